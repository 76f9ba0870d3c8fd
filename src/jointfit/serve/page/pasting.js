// A pasted table. The server parses it, and this shows where each column went and lets that change.

import { fill, html } from "./elements.js";
import { clearMessages } from "./fields.js";
import { counted } from "./words.js";

const IS_A_TABLE = /[\t\n\r;|]/;
const HOW = { name: "by its name", "similar name": "by a similar name", position: "by its position", choice: "as you chose" };

export class Pasting {
  // `post(route, body)` asks the server.
  constructor(grid, panel, post) {
    Object.assign(this, { grid, panel, post, pending: Promise.resolve() });
    this.forget();
    grid.table.addEventListener("paste", (event) => {
      const text = event.clipboardData.getData("text");
      if (!IS_A_TABLE.test(text.replace(/[\r\n]+$/, "")) || !event.target.name) return;
      event.preventDefault();
      this.pending = this.paste(text, event.target);
    });
  }

  forget() {
    Object.assign(this, { columns: [], skipped: [], box: null, failure: "" });
    this.panel.hidden = true;
    fill(this.panel);
  }

  // Whether the matching still has to be looked at.
  get isInDoubt() {
    return Boolean(this.box) && !this.box.checked;
  }

  // For the answer: what was pasted and is not in it.
  get remarks() {
    const unused = this.columns.filter((column) => !column.field).map((column) => column.title);
    return [
      unused.length > 0 && `Pasted, but not used: ${unused.join(", ")}.`,
      this.failure && `The last paste was not used. ${this.failure}`,
    ].filter(Boolean);
  }

  async paste(text, target) {
    const { grid } = this;
    const [row, position] = [target.closest("tbody"), target.closest("td").cellIndex];
    const pasted = await this.post("paste", { text, column: position }).catch(() => ({ detail: [{ msg: "The calculator did not answer." }] }));
    this.panel.querySelectorAll(".failure").forEach((old) => old.remove());
    if (pasted.detail) {
      this.failure = pasted.detail[0].msg;
      this.box = html("input", { type: "checkbox" });
      this.panel.prepend(html("p", { class: "doubt failure" }, `Nothing was pasted. ${this.failure}`, html("label", {}, this.box, " Go on with the rows below")));
      this.panel.hidden = false;
      return grid.changed();
    }
    const before = grid.filled.length;
    const filled = pasted.columns.map((column) => column.field).filter(Boolean);
    let action;
    if (before && filled.length && !filled.includes(grid.fields[0].name)) {
      // Values go beside the times that are there, and none of the old ones stays from there on.
      const top = position ? grid.rows.indexOf(row) : 0;
      grid.rows.slice(top).forEach((old) => filled.forEach((field) => this.write(old, field, "")));
      this.rows = pasted.rows.map((_, k) => grid.rows[top + k] || grid.add());
      action = `These values went beside the times, from row ${top + 1} down.`;
    } else if (before && pasted.rows.length === 1 && !grid.isFilled(row) && row !== grid.rows[0]) {
      row.remove();
      this.rows = [grid.add()];
      action = `One row was added to the ${before} that were here.`;
    } else {
      grid.clear();
      this.rows = pasted.rows.map(() => grid.add());
      action = `${counted(pasted.rows.length, "row")} pasted${before ? `, in place of the ${before} that were here. Check the patient's other details too` : ""}.`;
    }
    this.failure = "";
    this.skipped = pasted.skipped;
    this.columns = pasted.columns.map((column, k) => ({
      ...column,
      title: column.heading || `column ${k + 1}`,
      cells: pasted.rows.map((cells) => cells[k]),
    }));
    this.columns.forEach((column) => this.place(column));
    this.show(action, pasted.doubts);
    grid.changed();
    grid.inputs(this.rows[0])[position].focus({ preventScroll: true });
    this.panel.scrollIntoView({ block: "nearest" });
  }

  write(row, field, text) {
    const input = this.grid.inputs(row).find((cell) => cell.name === field);
    input.value = text.replace(/\s*[\r\n]+\s*/g, " "); // an input would join two lines with nothing
    clearMessages(input);
  }

  place(column, isCleared = false) {
    if (column.field) this.rows.forEach((row, k) => this.write(row, column.field, isCleared ? "" : column.cells[k]));
  }

  choose(column, field) {
    for (const other of this.columns.filter((c) => c === column || (field && c.field === field))) {
      this.place(other, true);
      other.field = null;
    }
    Object.assign(column, { field: field || null, by: "choice" });
    this.place(column);
    this.columns.forEach((c) => c.refresh());
    this.grid.changed();
  }

  line(column) {
    const options = this.grid.fields.map((field) => html("option", { value: field.name }, field.label));
    const select = html("select", { "aria-label": `Use of ${column.title}` }, html("option", { value: "" }, "Not used"), options);
    const how = html("small", {});
    column.refresh = () => {
      select.value = column.field || "";
      how.textContent = column.field ? HOW[column.by] : "This column is not used.";
      how.className = column.field ? "" : "unused";
    };
    column.refresh();
    select.addEventListener("change", () => this.choose(column, select.value));
    const sample = column.cells.filter(Boolean).slice(0, 3).map((cell) => cell.slice(0, 20)).join(" · ");
    return html("tr", {}, html("td", {}, html("b", {}, column.title), html("small", {}, sample)), html("td", {}, select, how));
  }

  show(action, doubts) {
    this.box = doubts.length ? html("input", { type: "checkbox" }) : null;
    fill(
      this.panel,
      html("p", {}, action),
      this.skipped.map((cells) => html("p", { class: "notice" }, `This line above the rows is not used: ${cells.filter(Boolean).join(" · ")}`)),
      html("table", {}, this.columns.map((column) => this.line(column))),
      this.box && html("p", { class: "doubt" }, doubts.join(" "), html("label", {}, this.box, " The columns are matched rightly")),
    );
    this.panel.hidden = false;
  }
}
