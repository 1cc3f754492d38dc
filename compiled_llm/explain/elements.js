// Builds the page's elements. Strings become text nodes, so nothing in the report is ever read as markup.
"use strict";

const report = JSON.parse(document.getElementById("report").textContent);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Attributes that make a drawn shape work like a button.
const pressable = (action) => ({
  tabindex: 0,
  role: "button",
  onclick: action,
  onkeydown: (event) => event.key === "Enter" && action(),
});

const card = (title, ...children) => html("section", { class: "card" }, html("h2", {}, title), children);
const note = (...text) => html("p", { class: "note" }, text);
const code = (text) => html("code", {}, text);
const bar = (share) =>
  html("span", { class: "bar" }, html("span", { style: `width:${Math.min(100, 100 * share)}%` }));
const choice = (label, chosen, onclick) => html("button", { "aria-pressed": chosen, onclick }, label);

// A heading that starts with > is that of a column of numbers.
function table(headings, rows) {
  const cell = (tag) => (content, column) =>
    html(tag, headings[column].startsWith(">") ? { class: "number" } : {}, content);
  const head = html("tr", {}, headings.map((heading) => heading.replace(/^>/, "")).map(cell("th")));
  return html("table", {}, head, rows.map((row) => html("tr", {}, row.map(cell("td")))));
}

function listing(text, firstLine, markedLine) {
  const line = (content, index) =>
    html("div", { "data-line": firstLine + index, class: firstLine + index === markedLine ? "marked" : "" }, content);
  return html("pre", { class: "listing" }, text.replace(/\n$/, "").split("\n").map(line));
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const plural = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
const milliseconds = (seconds) => (seconds * 1e3).toFixed(seconds < 0.1 ? 2 : 0);
const percent = (share) => `${Math.round(100 * share)}%`;
