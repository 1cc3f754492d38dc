// The other sections, and the frame around them all.

const compilation = report.config.compilation_config;
const startupSeconds = sum(Object.values(report.startup_seconds));
const withoutPieces = () => card("No pieces or passes", note(`Compilation mode ${compilation.mode} has none. Use -O1 or above.`));

function passesSection() {
  const describeMiss = (miss) => {
    const excerpt = report.excerpts[miss.place];
    const facts = miss.count > 0 && `${plural(miss.count, "place")} with ${miss.agreeing_ops} of the pattern's ${miss.pattern_ops} ops`;
    return html(
      "li",
      {},
      miss.reason,
      facts && note(facts, miss.place && [", at ", code(miss.place)]),
      excerpt && listing(excerpt.text.split("\n")[excerpt.line - excerpt.first]?.trim() ?? "", excerpt.line),
    );
  };
  const rows = report.stages.slice(1).map((stage, index) => [
    html("button", { onclick: () => showPass(index + 1) }, stage.name),
    stage.matches,
    stage.near_misses.length
      ? html("ul", {}, stage.near_misses.map(describeMiss))
      : note(stage.matches ? "No near miss." : "It found nothing to change, and has no pattern to compare with."),
  ]);
  const off = Object.keys(compilation.pass_config).filter((name) => !compilation.pass_config[name]);
  return card(
    "Passes, in the order in which they ran",
    table(["Pass", ">Matches", "Where it did not match, and why"], rows),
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
    table(["Line", "Ops", ">Runs in a step", "How it runs"], rows),
    note("A pass may still fold one into a kernel, and Inductor fuses the others. The profile shows what they cost."),
  );
}

function profileSection() {
  const { machine } = report, bandwidth = machine.read_gb_per_second, peak = machine.matmul_gflop_per_second;
  const rate = (amount, seconds, limit) =>
    amount && seconds ? [(amount / seconds / 1e9).toFixed(1), bar(amount / seconds / 1e9 / limit)] : "–";
  const describeStep = (name) => {
    const step = report.profile[name], total = (field) => sum(step.kernels.map((kernel) => kernel[field] ?? 0));
    const all = { name: "all kernels", calls: total("calls"), seconds: total("seconds"), bytes: total("bytes"), flops: total("flops") };
    const row = ({ name, calls, seconds, bytes, flops }) => [
      name === all.name ? html("b", {}, name) : code(name),
      calls,
      milliseconds(seconds),
      [percent(seconds / all.seconds), bar(seconds / all.seconds)],
      bytes === null ? "–" : (bytes / 1e6).toFixed(2),
      rate(bytes, seconds, bandwidth),
      flops ? (flops / 1e6).toFixed(1) : "–",
      rate(flops, seconds, peak),
    ];
    const [reading, computing] = [all.bytes / bandwidth / 1e9, all.flops / peak / 1e9];
    return card(
      `A ${name} step: ${plural(step.tokens, "token")} after ${step.context}, in ${milliseconds(step.step_seconds)} ms`,
      note(`At this machine's limits its bytes would take ${milliseconds(reading)} ms, and its arithmetic ${milliseconds(computing)} ms.`),
      table(["Kernel", ">Calls", ">ms", ">Share", ">MB", `>GB/s, of ${bandwidth}`, ">MFLOP", `>GFLOP/s, of ${peak}`], [...step.kernels, all].map(row)),
    );
  };
  return [
    ["decode", "prefill"].filter((name) => name in report.profile).map(describeStep),
    note(
      `The limits were measured in this run on ${machine.device}, with ${plural(machine.threads, "thread")}. `,
      "Each step is timed as the engine runs it, and its kernels one by one without graphs. Bytes and FLOPs are ",
      "estimated from shapes; a kernel whose data is in a cache can exceed the bandwidth.",
    ),
  ];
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
  const phases = Object.entries(report.startup_seconds).map(([phase, seconds]) => [
    phase,
    seconds.toFixed(2),
    [percent(seconds / startupSeconds), bar(seconds / startupSeconds)],
  ]);
  const cache = !lastStage
    ? ["Compile cache: not used", note("Only compilation mode 3 is cached.")]
    : report.cache_hit
      ? ["Compile cache: hit", note("An ordinary start skips trace, passes, dump and compile. This one ran them for the dump.")]
      : [
          "Compile cache: miss",
          html("p", {}, `Why: ${report.cache_miss_reason}.`),
          note(report.cache_stored ? "The program is stored now, so the next start will hit." : "The program was not stored, so the next start will compile too."),
        ];
  return html(
    "div",
    { class: "columns" },
    card(`Start-up: ${startupSeconds.toFixed(1)} s, with the dump`, table(["Phase", ">Seconds", ">Share"], phases)),
    card(...cache),
  );
}

function configSection() {
  const link = (name) => html("li", {}, html("a", { href: encodeURIComponent(name) }, name));
  return html(
    "div",
    { class: "columns" },
    card("The resolved config", listing(JSON.stringify(report.config, null, 2), 1)),
    card("The dump, beside this page", html("ul", { class: "files" }, report.files.map(link))),
  );
}

const SECTIONS = {
  Pieces: lastStage ? piecesSection : withoutPieces,
  Passes: lastStage ? passesSection : withoutPieces,
  ...(report.left_to_aten && { ATen: atenSection }),
  Profile: profileSection,
  Buckets: bucketsSection,
  "Start-up": startupSection,
  Config: configSection,
};

function replace(selector, ...children) {
  const element = document.querySelector(selector);
  element.replaceChildren();
  fill(element, {}, children);
}

function show(section) {
  replace("nav", Object.keys(SECTIONS).map((name) => choice(name, name === section, () => show(name))));
  replace("main", SECTIONS[section]());
  focusRewrite();
}

function start() {
  const figure = (value, label) => html("div", { class: "figure" }, html("b", {}, value), label);
  document.title = `${report.model}: compiled-llm explain`;
  replace(
    "header",
    html("div", {}, html("h1", {}, report.model), note(`-O${report.config.optimization_level} · ${report.machine.device} · torch ${report.machine.torch}`)),
    lastStage && [figure(report.pieces, "pieces"), figure(report.distinct_pieces, "distinct")],
    lastStage && figure(sum(Object.values(report.pass_matches)), "rewrites"),
    figure(report.buckets.length, "graphs"),
    lastStage && figure(report.cache_hit ? "hit" : "miss", "compile cache"),
  );
  const firstRewrite = report.stages.findIndex((stage) => stage.pieces.some((piece) => piece.nodes.some((node) => node.added)));
  if (firstRewrite > 0) showPass(firstRewrite);
  else show(lastStage ? "Pieces" : "Profile");
}

start();
