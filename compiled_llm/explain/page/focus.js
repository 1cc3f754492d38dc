// The keyboard: a group of controls is one stop for Tab, and the focus outlives a redraw.

const membersOf = (element) => [...element.querySelectorAll("[data-key]")];

function makeTabStop(element, stop) {
  for (const member of membersOf(element)) member.setAttribute("tabindex", member === stop ? 0 : -1);
}

// Tab enters at the member that is chosen. Arrows, Home and End move among the members, and Enter or Space chooses.
function group(name, element) {
  const members = membersOf(element);
  const onkeydown = (event) => {
    const at = members.indexOf(event.target);
    if (at < 0 || event.altKey || event.ctrlKey || event.metaKey) return;
    const moves = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1, Home: 0, End: members.length - 1 };
    if (event.key in moves) members[moves[event.key]]?.focus();
    else if (event.key === " ") event.target.dispatchEvent(new MouseEvent("click", { cancelable: true }));
    else return;
    event.preventDefault();
  };
  makeTabStop(element, element.querySelector("[aria-current=true], [aria-pressed=true]") ?? members[0]);
  const onfocusin = (event) => members.includes(event.target) && makeTabStop(element, event.target);
  return fill(element, { role: "toolbar", "aria-label": name, onkeydown, onfocusin }, []);
}

const choices = (name, ...members) => group(name, html("div", { class: "choices" }, members));
const groupNamed = (name) => [...document.querySelectorAll("[role=toolbar]")].find((each) => each.ariaLabel === name);

// If the focused control is gone after `redraw`, its like gets the focus, or else what `fallback` returns.
function keepingFocus(redraw, fallback) {
  const before = document.activeElement, name = before.closest("[role=toolbar]")?.ariaLabel;
  redraw();
  if (before.isConnected) return;
  const home = name && groupNamed(name);
  const like = home && membersOf(home).find((member) => member.dataset.key === before.dataset.key);
  (like || fallback?.())?.focus({ preventScroll: true });
}
