"use strict";

const explanation = JSON.parse(document.getElementById("explanation").textContent);
const { texts, target, memory, buckets } = explanation;

// Strings only ever become text nodes, so no name can turn into markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (...children) => html("p", { class: "faint" }, children);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 2 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// A row of buttons, above what `draw` makes of the one that is pressed.
function tabs(names, draw) {
  const [panel, buttons] = [html("div", {}), names.map((name) => html("button", {}, name))];
  const press = (index) => {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    panel.replaceChildren(draw(index));
  };
  buttons.forEach((button, index) => button.addEventListener("click", () => press(index)));
  press(0);
  return [html("div", { class: "tabs" }, buttons), panel];
}

function memoryPlan({ card, parts, capacity }) {
  const fixed = ["var(--matmul)", "var(--attention)", "#8a63c9", "var(--faint)"];
  const cache = parts.findIndex(([name]) => name === "KV cache");
  const colours = parts.map((_, index) => (index === cache ? "var(--loop)" : (fixed[index] ?? "var(--line)")));
  const segment = ([name, bytes], index) =>
    html("div", { title: name, style: `flex: ${bytes}; background: ${colours[index]}` });
  const label = ([name, bytes], index) =>
    html("span", {}, html("i", { style: `background: ${colours[index]}` }), `${name} ${size(bytes)}`);
  return [
    html("h2", {}, card ? `Memory on one ${card[0]} of ${size(card[1])}` : "Memory"),
    html("div", { class: "bar" }, parts.map(segment)),
    html("div", { class: "legend" }, parts.map(label)),
    html("p", {}, capacity),
  ];
}

function kernelDetails(kernel) {
  const op = (name) => html("span", { class: ["linear", "attention"].includes(name) ? `op ${name}` : "op" }, name);
  const launch = ([{ entry, grid, threads, shared_bytes }, source]) => [
    note(`${entry}: ${grid.join("×")} blocks of ${threads} threads, ${size(shared_bytes)} of dynamic shared memory`),
    html("pre", {}, texts[source]),
  ];
  const summary = html(
    "summary",
    {},
    kernel.ops.map(op),
    html("div", { class: "code" }, kernel.modules.join(", ")),
    html("div", { class: "code faint" }, kernel.tiling),
  );
  return html("details", {}, summary, html("pre", {}, texts[kernel.graph]), kernel.launches.map(launch));
}

function kernelTable({ groups }) {
  const columns = [
    ["est. µs", (kernel) => (kernel.estimated_ns / 1e3).toFixed(1)],
    ["measured µs", (kernel) => (kernel.measured_ns == null ? "" : (kernel.measured_ns / 1e3).toFixed(1))],
    ["MB", (kernel) => (kernel.bytes / 1e6).toFixed(2)],
    ["GFLOP", (kernel) => (kernel.flops / 1e9).toFixed(3)],
    ["registers", (kernel) => kernel.launches.flatMap(([launch]) => launch.registers ?? []).join(", ")],
  ].filter(([, cell]) => cell(groups[0].kernels[0]));
  const rows = ({ repeats, kernels }) =>
    kernels.map((kernel, index) =>
      html(
        "tr",
        {},
        index === 0 && html("td", { class: "number repeats", rowspan: kernels.length }, `${repeats}×`),
        html("td", {}, kernelDetails(kernel)),
        columns.map(([, cell]) => html("td", { class: "number" }, cell(kernel))),
      ),
    );
  const headings = columns.map(([name]) => html("th", { class: "number" }, name));
  const head = html("tr", {}, html("th", {}), html("th", {}, "Kernel (open one for its graph and source)"), headings);
  return html("div", { class: "scrolling" }, html("table", {}, head, groups.map(rows)));
}

// Both axes are logarithmic. FLOPs a nanosecond are GFLOP/s.
function roofline({ groups }) {
  const points = groups.flatMap((group) => group.kernels).filter((kernel) => kernel.flops > 0);
  const rates = points.flatMap((kernel) => [kernel.estimated_ns, kernel.measured_ns || []].flat().map((ns) => kernel.flops / ns));
  const axis = (values, start, end) => {
    const [low, high] = [Math.floor(Math.log10(Math.min(...values))), Math.ceil(Math.log10(Math.max(...values)))];
    const at = (value) => start + ((end - start) * (Math.log10(value) - low)) / (high - low);
    const ticks = Array.from({ length: high - low + 1 }, (_, index) => Number(`1e${low + index}`));
    return { at, ticks, low: 10 ** low, high: 10 ** high };
  };
  const ridge = target.flops / target.bandwidth;
  const x = axis([1, 2 * ridge, ...points.map((kernel) => kernel.flops / kernel.bytes)], 52, 366);
  const y = axis([x.low * target.bandwidth, 1.05 * target.flops, ...rates], 214, 8);
  const roof = [x.low, ridge, x.high].map((at) => [x.at(at), y.at(Math.min(target.flops, at * target.bandwidth))]);
  const dot = (kernel, ns, isMeasured) => {
    const colour = kernel.ops.includes("attention") ? "var(--attention)" : "var(--matmul)";
    const place = { cx: x.at(kernel.flops / kernel.bytes), cy: y.at(kernel.flops / ns), r: 4 };
    const style = `stroke: ${colour}; stroke-width: 1.5; fill: ${isMeasured ? colour : "transparent"}`;
    return svg("circle", { ...place, style }, svg("title", {}, kernel.modules.join(", ") || "attention"));
  };
  const label = (attributes, text) => svg("text", { "text-anchor": "middle", ...attributes }, text);
  return svg(
    "svg",
    { viewBox: "0 0 384 248", role: "img", "aria-label": "Roofline" },
    x.ticks.map((tick) => [svg("line", { x1: x.at(tick), x2: x.at(tick), y1: 8, y2: 214 }), label({ x: x.at(tick), y: 228 }, tick)]),
    y.ticks.map((tick) => [
      svg("line", { x1: 52, x2: 366, y1: y.at(tick), y2: y.at(tick) }),
      label({ x: 47, y: y.at(tick) + 4, "text-anchor": "end" }, tick / 1e3),
    ]),
    label({ x: 209, y: 244 }, "FLOPs a byte"),
    label({ transform: "translate(10 111) rotate(-90)" }, "TFLOP/s"),
    svg("polyline", { points: roof.join(" ") }),
    points.map((kernel) => [dot(kernel, kernel.estimated_ns, false), kernel.measured_ns ? dot(kernel, kernel.measured_ns, true) : null]),
  );
}

function rewrites({ forms }) {
  const SHOWN = 3;
  const row = ({ rewrites, extra_ns, is_chosen }) =>
    html(
      "tr",
      { class: is_chosen ? "chosen" : "" },
      html("td", {}, (rewrites.length ? rewrites : ["as written"]).map((rule) => html("div", {}, rule))),
      html("td", { class: "number" }, is_chosen ? "chosen" : `${extra_ns < 0 ? "" : "+"}${(extra_ns / 1e3).toFixed(2)} µs`),
    );
  const table = (forms) => html("table", { class: "code" }, forms.map(row));
  const ofFunction = ([name, forms]) => {
    const { first, rest } = Object.groupBy(forms, (form, rank) => (rank < SHOWN || !form.rewrites.length ? "first" : "rest"));
    const more = rest && html("details", {}, html("summary", { class: "faint" }, `${rest.length} more`), table(rest));
    return [html("p", {}, `Forms of ${name}`), table(first), more];
  };
  return forms.length ? [...Map.groupBy(forms, (form) => form.function)].map(ofFunction) : note("There was nothing to choose from.");
}

// Marks the lines that the other side lacks, whatever their values are numbered.
function listing([name, text], [, other]) {
  const shape = (line) => line.replace(/%\d+/g, "%");
  const shared = new Set(texts[other].split("\n").map(shape));
  const lines = texts[text].split("\n").map((line) => [shared.has(shape(line)) ? line : html("mark", {}, line), "\n"]);
  const pre = html("pre", {});
  lines.forEach((line) => pre.append(...line));
  return html("div", {}, note(name === "traced" ? "As traced" : `After ${name}`), pre);
}

function passes({ stages }) {
  const change = (index) => {
    const [before, after] = stages.slice(index);
    return html("div", { class: "halves" }, listing(before, after), listing(after, before));
  };
  return tabs(stages.slice(1).map(([pass]) => pass), change);
}

function bucketView(bucket) {
  const ms = (ns, kind) => (ns == null ? "" : `, ${(ns / 1e6).toFixed(3)} ms ${kind}`);
  const kernels = [
    html("h2", {}, `${bucket.name}: ${bucket.calls} kernels`, ms(bucket.estimated_ns, "estimated"), ms(bucket.measured_ns, "measured")),
    note(`Figures are for one call in a full step, with contexts and prompts of ${explanation.context} tokens.`),
    kernelTable(bucket),
  ];
  const choices = [
    html("h2", {}, "Roofline"),
    roofline(bucket),
    note("Rings are estimates, and dots measurements."),
    html("h2", {}, "Rewrites"),
    note("Costs are for a step through two of each layer."),
    rewrites(bucket),
  ];
  return html(
    "div",
    {},
    html("div", { class: "columns" }, html("div", {}, kernels), html("div", {}, choices)),
    html("h2", {}, "Passes"),
    note(`Rules: ${bucket.rules.join(", ")}`),
    passes(bucket),
  );
}

const bucketNames = buckets.map((bucket) => bucket.name);
document.title = `${explanation.model} · ingot explain`;
filled(document.body, {}, [
  html("h1", {}, explanation.model),
  note(explanation.summary),
  memoryPlan(memory),
  html("h2", {}, "Buckets"),
  tabs(bucketNames, (index) => bucketView(buckets[index])),
]);
