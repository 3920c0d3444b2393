// The table of predictions. Only one page of it is drawn, so many records cost little.
// Users' text goes in through `append`, which never reads it as markup.
"use strict";

const PAGE_SIZE = 50;
const NARROWEST_COLUMN = 170; // pixels
const CHOICES = ["order", "score", "result", "reverse", "search"];
const control = (id) => document.getElementById(id);
const { results, scores, firstScore, records } = JSON.parse(control("data").textContent);
let shown = [];
let start = 0;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// The chosen score of one result's answer, or null.
function scoreOf(record, result) {
  return record.answers[result]?.scores[control("score").selectedIndex] ?? null;
}

function changeOf(record, result) {
  const before = scoreOf(record, 0);
  const after = scoreOf(record, result);
  return before === null || after === null ? null : after - before;
}

// Whether higher is better for the chosen score, or null if its metric does not say.
function higherIsBetter() {
  return scores[control("score").selectedIndex]?.higherIsBetter ?? null;
}

// 1 if the worst records have the lowest values of the chosen score, and -1 if the highest.
function direction() {
  return higherIsBetter() === false ? -1 : 1;
}

// A pattern for the text in the search box, or null. Any white space matches any other.
function searched() {
  const text = control("search").value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+");
  return text ? new RegExp(`(${text})`, "iu") : null;
}

function holds(record, pattern) {
  const answers = record.answers.flatMap((answer) => (answer ? [answer.text, answer.reasoning] : []));
  return [record.reference, ...answers, ...record.parts.map(([, text]) => text)].some((text) => pattern.test(text));
}

// An element with this text, in which the search's matches are highlighted.
function textOf(tag, text) {
  const pattern = searched();
  const made = element(tag, "text");
  for (const [index, piece] of (pattern ? text.split(pattern) : [text]).entries()) {
    made.append(index % 2 ? element("mark", "", piece) : piece);
  }
  return made;
}

function sort() {
  const order = control("order").value;
  const result = control("result").selectedIndex;
  const pattern = searched();
  const sign = (control("reverse").checked ? -1 : 1) * (order === "place" ? 1 : direction());
  const valueOf = { score: scoreOf, change: changeOf, place: (record) => record.place }[order];
  const found = pattern ? records.filter((record) => holds(record, pattern)) : records;
  const valued = found.map((record) => ({ record, value: valueOf(record, result) }));
  const ranked = valued.filter(({ value }) => value !== null);
  ranked.sort((a, b) => sign * (a.value - b.value));
  const unranked = valued.filter(({ value }) => value === null);
  shown = [...ranked, ...unranked].map(({ record }) => record);
}

function figure(value) {
  return String(Number(value.toPrecision(4)));
}

function answerCell(record, result) {
  const answer = record.answers[result];
  if (!answer) return element("td", "note", "not among its records");
  const cell = element("td", "answer");
  if (answer.reasoning) {
    const reasoning = element("details", "note", element("summary", "", "reasoning"), textOf("div", answer.reasoning));
    reasoning.open = Boolean(reasoning.querySelector("mark"));
    cell.append(reasoning);
  }
  cell.append(textOf("div", answer.text));
  if (!answer.text.trim()) cell.append(element("span", "flag", "empty"));
  if (answer.isCutOff) cell.append(element("span", "flag", "cut off"));
  const score = scoreOf(record, result);
  if (score !== null) cell.append(element("span", "note", `${control("score").value} ${figure(score)} `));
  const change = changeOf(record, result);
  if (change) {
    const verdict = change * direction() > 0 ? "better" : "worse";
    const style = higherIsBetter() === null ? "note" : `note ${verdict}`;
    cell.append(element("span", style, `${change > 0 ? "+" : ""}${figure(change)}`));
  }
  return cell;
}

function row(record) {
  const parts = record.parts.map(([name, text]) => element("div", "part", element("span", "note", `${name} `), textOf("span", text)));
  const toggle = element("button", "toggle");
  const reference = element("td", "", textOf("div", record.reference));
  const answers = results.map((_, result) => answerCell(record, result));
  reference.dataset.name = "reference";
  answers.forEach((cell, result) => {
    cell.dataset.name = results[result].name;
    cell.style.setProperty("--colour", results[result].colour);
  });
  const place = element("td", "note", record.place, toggle);
  const made = element("tr", "", place, element("td", "", element("div", "text", ...parts)), reference, ...answers);
  toggle.addEventListener("click", () => setOpen(made, !made.classList.contains("open")));
  setOpen(made, false);
  return made;
}

function setOpen(tableRow, isOpen) {
  tableRow.classList.toggle("open", isOpen);
  const toggle = tableRow.querySelector(".toggle");
  toggle.textContent = isOpen ? "less" : "more";
  toggle.ariaExpanded = isOpen;
}

// Only a row with a text that is too long for it can be opened. A search opens it to show a hidden match.
function markLongTexts() {
  const rows = [...control("predictions").tBodies[0].rows].filter((each) => !each.classList.contains("open"));
  const texts = rows.map((each) => [...each.querySelectorAll("td > .text")]);
  const clipped = new Set(texts.flat().filter((text) => text.scrollHeight > text.clientHeight + 1));
  rows.forEach((each, index) => {
    for (const text of texts[index]) text.classList.toggle("clipped", clipped.has(text));
    each.querySelector(".toggle").hidden = !each.querySelector(".clipped");
    if (each.querySelector(".clipped mark")) setOpen(each, true);
  });
}

function turnTo(first) {
  start = first;
  const page = shown.slice(start, start + PAGE_SIZE);
  control("predictions").tBodies[0].replaceChildren(...page.map(row));
  markLongTexts();
  control("range").textContent = page.length ? `${start + 1}–${start + page.length} of ${shown.length}` : "none";
  control("previous").disabled = start === 0;
  control("next").disabled = start + PAGE_SIZE >= shown.length;
}

// After a user's action: show the list from its top, and keep the choices for the Back button.
function show(first) {
  const isScrolledPast = control("list").getBoundingClientRect().top < 0;
  turnTo(first);
  if (isScrolledPast) control("list").scrollIntoView();
  const values = CHOICES.map((id) => control(id)[stateKey(control(id))]);
  history.replaceState({ values, start }, "");
}

function stateKey(input) {
  return { checkbox: "checked", search: "value" }[input.type] ?? "selectedIndex";
}

function heading({ name, colour }) {
  const swatch = element("span", "swatch");
  swatch.style.background = colour;
  return element("th", "", swatch, name);
}

function fitWidth() {
  const isNarrow = document.body.clientWidth < NARROWEST_COLUMN * (results.length + 2.5);
  control("predictions").classList.toggle("stacked", isNarrow);
  document.body.style.setProperty("--controls-height", `${control("controls").offsetHeight}px`);
  markLongTexts();
}

records.forEach((record, index) => { record.place = index + 1; });
const headings = ["#", "record", "reference"].map((name) => element("th", "", name));
control("predictions").tHead.append(element("tr", "", ...headings, ...results.map(heading)));
control("score").append(...scores.map(({ name }) => new Option(name, name, false, name === firstScore)));
control("result").append(...results.map(({ name }) => new Option(name)));
control("result").selectedIndex = results.length - 1;
control("order").querySelector("[value=change]").disabled = results.length < 2;
history.state?.values.forEach((value, index) => {
  const input = control(CHOICES[index]);
  input[stateKey(input)] = value;
});

control("controls").addEventListener("submit", (event) => event.preventDefault());
control("controls").addEventListener("input", () => { sort(); show(0); });
control("previous").addEventListener("click", () => show(start - PAGE_SIZE));
control("next").addEventListener("click", () => show(start + PAGE_SIZE));
addEventListener("resize", fitWidth);
sort();
turnTo(history.state?.start < shown.length ? history.state.start : 0);
fitWidth();
