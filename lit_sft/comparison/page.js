// The table of predictions. Only one page of it is drawn, so many records cost little.
// Users' text goes in through `append`, which never reads it as markup.
"use strict";

const PAGE_SIZE = 50;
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

function holds(record, wanted) {
  const answers = record.answers.map((answer) => answer?.text ?? "");
  const texts = [record.reference, ...answers, ...record.fields.map(([, text]) => text)];
  return texts.some((text) => text.toLowerCase().includes(wanted));
}

function sort() {
  const order = control("order").value;
  const result = control("result").selectedIndex;
  const wanted = control("search").value.toLowerCase();
  const sign = (control("reverse").checked ? -1 : 1) * (order === "place" ? 1 : direction());
  const valueOf = { score: scoreOf, change: changeOf, place: (record) => record.place }[order];
  const found = wanted ? records.filter((record) => holds(record, wanted)) : records;
  const valued = found.map((record) => ({ record, value: valueOf(record, result) }));
  const ranked = valued.filter(({ value }) => value !== null);
  ranked.sort((a, b) => sign * (a.value - b.value));
  const unranked = valued.filter(({ value }) => value === null);
  shown = [...ranked, ...unranked].map(({ record }) => record);
  turnTo(0);
}

function figure(value) {
  return String(Number(value.toPrecision(4)));
}

function answerCell(record, result) {
  const answer = record.answers[result];
  if (!answer) return element("td", "note", "not among its records");
  const cell = element("td", "answer");
  if (answer.reasoning) {
    const reasoning = element("div", "text", answer.reasoning);
    cell.append(element("details", "note", element("summary", "", "reasoning"), reasoning));
  }
  cell.append(element("div", "text", answer.text));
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
  const fields = record.fields.map(([name, text]) => element("div", "", element("span", "note", `${name} `), text));
  return element(
    "tr", "",
    element("td", "note", record.place),
    element("td", "", element("div", "text", ...fields)),
    element("td", "", element("div", "text", record.reference)),
    ...results.map((_, result) => answerCell(record, result)),
  );
}

function turnTo(first) {
  start = first;
  const page = shown.slice(start, start + PAGE_SIZE);
  control("predictions").tBodies[0].replaceChildren(...page.map(row));
  control("range").textContent = page.length ? `${start + 1}–${start + page.length} of ${shown.length}` : "none";
  control("previous").disabled = start === 0;
  control("next").disabled = start + PAGE_SIZE >= shown.length;
}

function heading({ name, colour }) {
  const swatch = element("span", "swatch");
  swatch.style.background = colour;
  return element("th", "", swatch, name);
}

records.forEach((record, index) => { record.place = index + 1; });
const headings = ["#", "record", "reference"].map((name) => element("th", "", name));
control("predictions").tHead.append(element("tr", "", ...headings, ...results.map(heading)));
control("score").append(...scores.map(({ name }) => new Option(name, name, false, name === firstScore)));
control("result").append(...results.map(({ name }) => new Option(name)));
control("result").selectedIndex = results.length - 1;
control("order").querySelector("[value=change]").disabled = results.length < 2;
for (const id of ["order", "score", "result", "reverse", "search"]) control(id).addEventListener("input", sort);
control("previous").addEventListener("click", () => turnTo(start - PAGE_SIZE));
control("next").addEventListener("click", () => turnTo(start + PAGE_SIZE));
sort();
