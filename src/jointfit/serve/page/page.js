// The form. Each input knows its place in the request, so a slip comes back to its own cell.

import { details, risks } from "./answers.js";
import { html } from "./draw.js";

const model = await (await fetch("model")).json();
const one = (selector) => document.querySelector(selector);
const [form, answer, doubts, message] = ["form", "#answer", "#doubts", "#message"].map(one);
let running = new AbortController();
let count = 0;

const hint = (field) =>
  [field.plausible && `plausible: ${field.plausible.join(" to ")}`, field.kind === "date" && "year-month-day", field.if_empty && !field.marker && `empty: ${field.if_empty}`]
    .filter(Boolean)
    .join("; ");

function control(field, inTable) {
  const id = `cell-${count++}`;
  const attributes = { id, name: field.name, "aria-label": field.label, "aria-describedby": `${id}-slip` };
  const options = field.levels.map((level) => html("option", { value: level }, level));
  const slip = html("span", { id: `${id}-slip`, class: "slip" });
  if (!options.length) return [html("input", attributes), slip];
  if (!inTable) return [html("select", attributes, html("option", {}), options), slip];
  // A level that is pasted wrong has to stay on screen, which a select cannot do.
  return [html("input", { ...attributes, list: `${id}-levels` }), html("datalist", { id: `${id}-levels` }, options), slip];
}

function fields(section, all) {
  section.hidden = !all.length;
  return all.map((field) => {
    const [input, slip] = control(field, false);
    input.value = field.value ?? "";
    const label = html("label", { for: input.id }, field.label);
    section.querySelector("div").append(html("div", {}, label, input, html("span", { class: "hint" }, hint(field)), slip));
    return input;
  });
}

// It always ends in an empty row.
function grid(section, columns, inTable) {
  const body = section.querySelector("tbody");
  const rows = () => [...body.rows].map((row) => [...row.querySelectorAll("input, select")]);
  const isFilled = (row) => row.some((input) => input.value.trim());
  const add = () => body.append(html("tr", {}, columns.map((field) => html("td", {}, control(field, inTable)))));
  const grow = () => isFilled(rows().at(-1)) && add();
  section.hidden = !columns.length;
  section.querySelector("tr").append(...columns.map((field) => html("th", { scope: "col" }, field.label, html("span", { class: "hint" }, hint(field)))));
  section.addEventListener("input", grow);
  body.addEventListener("paste", (event) => {
    const text = event.clipboardData.getData("text").replace(/[\r\n]+$/, "");
    if (!/[\t\n\r;]/.test(text)) return;
    event.preventDefault();
    const lines = text.split(/\r\n|[\r\n]/).map((line) => line.split(text.includes("\t") ? "\t" : ";"));
    const named = lines[0].map((cell) => columns.findIndex((f) => [f.name, f.label].some((name) => name.toLowerCase() === cell.trim().toLowerCase())));
    const hasHeader = named.some((k) => k >= 0);
    const [top, left] = [event.target.closest("tr").sectionRowIndex, event.target.closest("td").cellIndex];
    const places = hasHeader ? named : Array.from({ length: Math.max(...lines.map((line) => line.length)) }, (_, k) => left + k);
    if (!hasHeader && places.at(-1) >= columns.length) {
      message.textContent = "Those rows have too many columns. Copy them with their header, or only the columns shown.";
      return;
    }
    lines.slice(Number(hasHeader)).forEach((line, k) => {
      if (top + k >= body.rows.length) add();
      const inputs = body.rows[top + k].querySelectorAll("input, select");
      line.forEach((cell, j) => inputs[places[j]] && (inputs[places[j]].value = cell.trim()));
    });
    event.target.dispatchEvent(new Event("input", { bubbles: true }));
    const unused = lines[0].filter((_, j) => hasHeader && named[j] < 0);
    if (unused.length) message.textContent = `These columns were not used: ${unused.join(", ")}.`;
  });
  add();
  return () => rows().filter(isFilled);
}

const number = (name, label, value) => ({ name, label, value, levels: [], kind: "number" });
const covariates = fields(one("#covariates"), model.covariates);
const visits = grid(one("#visits"), model.visits, true);
const kinds = { name: "event", label: "Event", levels: model.past_events };
const events = grid(one("#events"), model.past_events.length ? [kinds, { ...model.time, name: "time" }] : [], false);
const [landmark, ...rest] = fields(one("#question"), [
  { ...model.time, name: "landmark", label: `Now (${model.time.label})`, if_empty: "the last visit or event" },
  ...model.ahead.map((value, k) => number("ahead", `${model.unit ? `${model.unit[0].toUpperCase()}${model.unit.slice(1)}s` : "Time"} ahead (${k + 1})`, value)),
  ...(model.has_risks ? [number("risk", "Threshold (%)", 50)] : []),
]);
const [aheads, threshold] = [rest.slice(0, model.ahead.length), rest[model.ahead.length]];

function slipAt(input, text) {
  input.setAttribute("aria-invalid", Boolean(text));
  document.getElementById(`${input.id}-slip`).textContent = text;
}

function forget() {
  running.abort();
  running = new AbortController();
  answer.replaceChildren();
  answer.removeAttribute("data-done");
  message.textContent = "";
}

// The request, and the same shape with each cell's input in place of its value.
function question() {
  const byName = (inputs) => Object.fromEntries(inputs.map((input) => [input.name, input]));
  const patient = { covariates: byName(covariates), visits: visits().map(byName), events: events().map(byName), landmark };
  const inputs = { patients: [patient], ahead: aheads.filter((input) => input.value.trim()), risk: threshold };
  const body = JSON.parse(JSON.stringify(inputs, (_, value) => (value instanceof Element ? value.value : value)));
  body.risk = threshold && Number(threshold.value.replace(",", ".")) / 100;
  return { inputs, body: { ...body, confirmed: doubts.control.checked } };
}

function entered(body) {
  const [patient] = body.patients;
  const rows = (own) => own.map((row) => Object.values(row).join(" | ")).join(";  ");
  const lines = [
    model.covariates.map((field) => `${field.label}: ${patient.covariates[field.name]}`).join("; "),
    patient.visits.length && `${model.visits.map((field) => field.label).join(" | ")}: ${rows(patient.visits)}`,
    patient.events.length && `Events: ${rows(patient.events)}`,
  ];
  return html("div", { class: "entered" }, lines.filter(Boolean).map((line) => html("p", {}, line)));
}

function showSlips(slips, inputs) {
  const loose = [];
  for (const slip of slips) {
    const input = slip.loc.reduce((part, key) => (part instanceof Element ? part : part?.[key]), inputs);
    if (input instanceof Element) slipAt(input, input === threshold ? "Give a percentage between 0 and 100." : slip.msg);
    else loose.push(slip.msg);
  }
  doubts.hidden &&= !slips.some((slip) => slip.type === "doubt");
  message.textContent = loose.join("\n") || "Mend the marked cells.";
  one("[aria-invalid=true]")?.focus();
}

async function calculate() {
  forget();
  form.querySelectorAll("[aria-invalid=true]").forEach((input) => slipAt(input, ""));
  const [{ inputs, body }, { signal }] = [question(), running];
  // One part at a time, so that each shows as soon as it is known.
  const wanted = {
    risks: model.has_risks,
    forecast: model.visits.length,
    curve: model.has_risks,
    states: model.has_states,
    counts: model.recurrent.length,
    changes: model.has_risks,
    times: model.has_risks,
  };
  const [parts, known] = [Object.keys(wanted).filter((part) => wanted[part]), { warnings: [] }];
  const working = html("p", { class: "hint" }, "Calculating…");
  answer.append(working);
  try {
    for (const part of parts) {
      const headers = { "content-type": "application/json", prefer: "slips=200" };
      const found = await (await fetch("predict", { method: "POST", headers, signal, body: JSON.stringify({ ...body, parts: [part] }) })).json();
      if (signal.aborted) return;
      if (found.detail) return showSlips(found.detail, inputs);
      Object.assign(known, found, { warnings: [...known.warnings, ...found.warnings] });
      answer.replaceChildren(entered(body), ...risks(model, known), ...details(model, known, body.risk), working);
    }
    answer.setAttribute("data-done", "");
  } catch (error) {
    if (!signal.aborted) message.textContent = `The calculator did not answer (${error.message}). What you typed is still here.`;
  } finally {
    working.remove();
  }
}

form.addEventListener("input", (event) => {
  forget();
  if (event.target === doubts.control) return;
  slipAt(event.target, "");
  doubts.control.checked = false; // it was about the values as they were
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  calculate();
});
one("#print").addEventListener("click", () => print());
one("#study").textContent = model.study;
one("#facts").textContent = `A joint model, fitted to ${model.facts.join("; ")}.`;
one("#verdict").textContent = model.problems.length ? `NOT CONVERGED: ${model.problems.join("; ")}. Do not rely on these risks.` : "The fit converged.";
one("#verdict").className = model.problems.length ? "fail" : "hint";
