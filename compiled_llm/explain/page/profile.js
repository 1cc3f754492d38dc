// The Profile section: each step by kernel.

function kernelRow(kernel, name) {
  const { calls, seconds, median_seconds, unsteady, share, bytes, flops, share_of_limit, limit } = kernel;
  const spread = seconds ? `+${percent(median_seconds / seconds - 1)}` : "–";
  const rate = limit === "memory" ? `${(bytes / seconds / 1e9).toFixed(1)} GB/s` : `${(flops / seconds / 1e9).toFixed(1)} GFLOP/s`;
  return [
    name,
    calls,
    milliseconds(seconds),
    html("span", { title: `median ${milliseconds(median_seconds)} ms` }, unsteady ? tag("miss", `⚠ ${spread}`) : spread),
    [percent(share), bar(share)],
    bytes === null ? "–" : (bytes / 1e6).toFixed(2),
    flops ? (flops / 1e6).toFixed(1) : "–",
    share_of_limit === null ? "–" : [percent(share_of_limit), bar(share_of_limit), note(rate)],
  ];
}

function stepCard(name) {
  const step = report.profile[name];
  const rows = [...step.kernels.map((kernel) => kernelRow(kernel, code(kernel.name))), kernelRow(step.total, html("b", {}, step.total.name))];
  return card(
    `A ${name} step: ${plural(step.tokens, "token")}${step.context ? ` after ${step.context}` : ""}, in ${milliseconds(step.step_seconds)} ms`,
    note(`That is the fastest of ${step.rounds} rounds. The median was ${milliseconds(step.median_step_seconds)} ms.`),
    step.warnings.map((warning) => html("p", { class: "warning" }, warning)),
    table(["Kernel", ">Calls", ">ms", ">Spread", ">Share", ">MB", ">MFLOP", ">Of the limit"], rows),
  );
}

function profileSection() {
  const { device, threads, read_gb_per_second, matmul_gflop_per_second } = report.machine;
  return [
    ["decode", "prefill"].filter((name) => name in report.profile).map(stepCard),
    card(
      "How to read this",
      note("Each call counts with its fastest time in any round, since other load only adds time. The spread is how much longer the medians were."),
      note(
        `The limits are ${read_gb_per_second} GB/s for reading memory and ${matmul_gflop_per_second} GFLOP/s for torch's matmul, as measured in this run on `,
        `${device} with ${plural(threads, "thread")}. A kernel is held against the one that would slow it more. Bytes and FLOPs are estimated from `,
        "shapes, and a kernel can pass 100% if its data is in a cache or it multiplies in fewer bits.",
      ),
    ),
  ];
}
