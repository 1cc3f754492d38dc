// The header and the tabs, and the drawing of whatever the address names.

const SECTIONS = new Map([
  ["pieces", ["Pieces", lastStage ? piecesSection : withoutPieces]],
  ["passes", ["Passes", lastStage ? passesSection : withoutPieces]],
  ...(report.left_to_aten ? [["aten", ["ATen", atenSection]]] : []),
  ["profile", ["Profile", profileSection]],
  ["buckets", ["Buckets", bucketsSection]],
  ["startup", ["Start-up", startupSection]],
  ["config", ["Config", configSection]],
]);
const hasGraphs = () => Boolean(lastStage) && view.tab === "pieces";
let shownAddress;

function showAddress() {
  if (location.hash === shownAddress) return;
  const earlier = view, [wanted, unknown] = readAddress([...SECTIONS.keys()]);
  view = wanted;
  shownAddress = addressOf(view);
  if (location.hash !== shownAddress) location.replace(shownAddress);
  replace(document.getElementById("notice"), unknown.length > 0 && `This report has no ${unknown.join(" and no ")}.`);
  document.title = `${SECTIONS.get(view.tab)[0]} of ${report.model}: compiled-llm explain`;
  const isNewGraph = ["tab", "piece", "stage"].some((part) => view[part] !== earlier[part]);
  const drawTab = ([tab, [label]]) => link({ tab }, { "data-key": tab, "aria-current": tab === view.tab }, label);
  const redraw = () => {
    replace(document.querySelector("nav"), choices("Sections", [...SECTIONS].map(drawTab)));
    if (isNewGraph) replace(document.querySelector("main"), SECTIONS.get(view.tab)[1]());
    if (isNewGraph && hasGraphs()) drawGraphs();
    if (hasGraphs()) showNode(isNewGraph);
  };
  const closedNode = !isNewGraph && document.querySelector(".node[aria-current]");
  const chosen = (name) => groupNamed(name)?.querySelector("[aria-current=true]");
  keepingFocus(redraw, () => document.querySelector(".node[aria-current]") ?? (closedNode || chosen("Passes") || chosen("Sections")));
}

function showHeader() {
  const figure = (value, label) => html("div", { class: "figure" }, html("b", {}, value), label);
  const { device, torch } = report.machine;
  replace(
    document.querySelector("header"),
    html("div", {}, html("h1", {}, report.model), note(`-O${report.config.optimization_level} · ${device} · torch ${torch}`), report.left_out.map((remark) => note(remark))),
    html(
      "div",
      { class: "figures" },
      lastStage && [figure(report.pieces, "pieces"), figure(report.distinct_pieces, "distinct")],
      lastStage && figure(sum(Object.values(report.pass_matches)), "rewrites"),
      figure(report.buckets.length, "graphs"),
      lastStage && figure(report.cache_hit ? "hit" : "miss", "compile cache"),
    ),
  );
}

let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (drawnWidth === innerWidth) return;
  drawnWidth = innerWidth;
  if (hasGraphs()) keepingFocus(() => (drawGraphs(), showNode(true)));
});
addEventListener("hashchange", showAddress);
addEventListener("keydown", (event) => event.key === "Escape" && hasGraphs() && view.node && go({ node: undefined }));
showHeader();
showAddress();
