// Builds the page's elements. Strings become text nodes, so nothing in the report is ever read as markup.
"use strict";

const report = JSON.parse(document.getElementById("report").textContent);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function replace(element, ...children) {
  element.replaceChildren();
  return fill(element, {}, children);
}

const card = (title, ...children) => html("section", { class: "card" }, html("h2", {}, title), children);
const note = (...text) => html("p", { class: "note" }, text);
const code = (text) => html("code", {}, text);
const bar = (share) =>
  html("span", { class: "bar", "aria-hidden": true }, html("span", { style: `width:${Math.min(100, 100 * share)}%` }));
const tag = (kind, text) => html("span", { class: `tag ${kind}` }, text);
// `key` tells the button from the others of its group, so that it has the focus again after a redraw.
const choice = (key, label, chosen, onclick) => html("button", { "data-key": key, "aria-pressed": chosen, onclick }, label);

// A heading that starts with > is that of a column of numbers.
function table(headings, rows) {
  const cell = (name) => (content, column) =>
    html(name, headings[column].startsWith(">") ? { class: "number" } : {}, content);
  const head = html("tr", {}, headings.map((heading) => heading.replace(/^>/, "")).map(cell("th")));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, rows.map((row) => html("tr", {}, row.map(cell("td"))))));
}

// `classOf` is given each line's number and text. A long line wraps, under its own indentation.
function listing(text, firstLine, classOf = () => "") {
  const line = (content, index) => {
    const indent = content.length - content.trimStart().length, number = firstLine + index;
    return html("div", { "data-line": number, class: classOf(number, content), style: `--indent:${indent}` }, content);
  };
  return html("pre", { class: "listing" }, text.replace(/\n$/, "").split("\n").map(line));
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const plural = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
const milliseconds = (seconds) => (seconds * 1e3).toFixed(seconds < 1e-4 ? 3 : seconds < 0.1 ? 2 : 0);
const sentence = (text) => `${text.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1))}.`;
const percent = (share) => `${Math.round(100 * share)}%`;
