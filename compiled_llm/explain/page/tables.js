// The sections that are tables: Passes, ATen, Buckets, Start-up and Config.

const compilation = report.config.compilation_config;
const withoutPieces = () => card("No pieces or passes", note(`Compilation mode ${compilation.mode} has none. Use -O1 or above.`));

function passesSection() {
  const describeMiss = (stage) => (miss) => {
    const excerpt = report.excerpts[miss.place];
    const facts = miss.pattern_ops > 0 && `${plural(miss.count, "place")} with ${miss.agreeing_ops} of the pattern's ${miss.pattern_ops} ops`;
    return html(
      "li",
      {},
      sentence(miss.reason),
      miss.culprits.length > 0 && [" ", link(viewOfMiss(stage, miss), { class: "unbroken" }, "Show in the graph")],
      facts && note(facts, miss.place && [", at ", code(miss.place)]),
      excerpt && listing(excerpt.text.split("\n")[excerpt.line - excerpt.first]?.trim() ?? "", excerpt.line),
    );
  };
  const rows = passStages.map((stage) => {
    const { name, matches, near_misses } = report.stages[stage];
    const misses = near_misses.length > 0 && html("ul", {}, near_misses.map(describeMiss(stage)));
    return [link(viewOfPass(stage), { class: "name" }, name), matches, misses || note(matches ? "Nothing to report." : NO_PATTERN)];
  });
  const tower = Object.entries(report.tower_pass_matches).filter(([, count]) => count).map((pair) => pair.join(" "));
  const off = Object.keys(compilation.pass_config).filter((name) => !compilation.pass_config[name]);
  return card(
    "Passes, in the order in which they ran",
    table(["Pass", ">Matches", "Where it did not match, and why"], rows),
    tower.length > 0 && note(`Matches in the vision tower, which are not counted above: ${tower.join(", ")}.`),
    off.length > 0 && note(`Turned off: ${off.join(", ")}.`),
  );
}

function atenSection() {
  const rows = report.left_to_aten.map(({ file, line, text, ops, runs, is_slow }) => [
    [code(`${file.split("/").at(-1)}:${line}`), listing(text, line)],
    ops.join(", "),
    runs,
    is_slow ? "Called from Python" : "Left to the compiler",
  ]);
  return card(
    "Lines of the model's source that the importer left as ATen ops",
    rows.length ? table(["Line", "Ops", ">Runs in a step", "How it runs"], rows) : html("p", {}, "None: all of it became the engine's layers."),
    note("A pass may still fold one into a kernel, and Inductor fuses the others. The profile shows what they cost."),
  );
}

function bucketsSection() {
  const serves = {
    full_decode: "Decode steps: one graph, with the output projection",
    full: "Any step: one graph",
    piecewise: "Any step: a graph for each piece, with attention in between",
  };
  const describeKind = (kind) => {
    const rows = report.buckets.filter((bucket) => bucket.kind === kind).map(({ size, from, most_padding }) => [
      size,
      from === size ? size : `${from}–${size}`,
      most_padding,
      [percent(most_padding / size), bar(most_padding / size)],
    ]);
    return rows.length > 0 && card(serves[kind], table([">Bucket", ">Serves tokens", ">Most padding", ">Of the step"], rows));
  };
  return [
    card(
      ["Graph mode ", code(compilation.cudagraph_mode)],
      note(report.buckets.length ? "A step is padded to the next bucket. One that fits none runs without a graph." : "No graph is captured, and no step is padded."),
      report.unrecorded_ops.length > 0 && note(`Replays call these ops from Python: ${report.unrecorded_ops.join(", ")}.`),
    ),
    html("div", { class: "columns" }, Object.keys(serves).map(describeKind)),
  ];
}

function startupSection() {
  const start = (title, seconds, ...remarks) => {
    const total = sum(Object.values(seconds));
    const row = ([phase, taken]) => [phase, taken.toFixed(2), [percent(taken / total), bar(taken / total)]];
    return card(`${title}: ${total.toFixed(1)} s`, note(remarks), table(["Phase", ">Seconds", ">Share"], Object.entries(seconds).map(row)));
  };
  const cache = !lastStage
    ? ["Compile cache: not used", note("Only compilation mode 3 is cached.")]
    : report.cache_hit
      ? ["Compile cache: hit", note("The cache had this program. It was compiled again only for the dump.")]
      : [
          "Compile cache: miss",
          html("p", {}, `Why: ${report.cache_miss_reason}.`),
          note(report.cache_stored ? "The program is stored now, so the next start will hit." : "The program was not stored, so the next start will compile too."),
        ];
  const ordinary = report.ordinary_start;
  const source = !lastStage ? "" : ordinary?.cache_hit ? " It loaded the program from the compile cache." : " It had to compile.";
  return [
    card(...cache),
    html(
      "div",
      { class: "columns" },
      ordinary
        ? start("An ordinary start", ordinary.seconds, "Measured once in a new process, without a dump or a tokenizer.", source)
        : card("An ordinary start: not measured", note("It failed. The log of explain says why.")),
      start("The start that wrote the dump", report.startup_seconds, lastStage ? "It always compiles, and records every stage." : "It ran first."),
    ),
  ];
}

function configSection() {
  const file = (name) => html("li", {}, html("a", { href: encodeURIComponent(name), "data-key": name }, name));
  return html(
    "div",
    { class: "columns" },
    card("The resolved config", note("Secrets are masked, and paths are cut to their last name."), listing(JSON.stringify(report.config, null, 2), 1)),
    card(
      "The dump",
      note("These links work only while the page is in the dump's folder."),
      group("Files of the dump", html("div", { class: "files" }, html("ul", {}, report.files.map(file)))),
    ),
  );
}
