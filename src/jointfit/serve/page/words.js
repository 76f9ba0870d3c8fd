// Numbers and times in words. Every time is told from now, or as a date where the model has dates.

const DAY = 864e5; // milliseconds
const MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

export const short = (x) => Number(x.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 12 });
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const counted = (count, noun) => `${count} ${noun}${String(count) === "1" ? "" : "s"}`;
export const percent = (p) => (p < 0.001 ? "under 0.1%" : p > 0.999 ? "over 99.9%" : `${(100 * p).toFixed(1)}%`);
export const dateInWords = (date) => `${date.getUTCDate()} ${MONTHS[date.getUTCMonth()]} ${date.getUTCFullYear()}`;

// The date on the user's own wall, as 2020-01-31.
export function today() {
  const now = new Date();
  return new Date(now.getTime() - now.getTimezoneOffset() * 6e4).toISOString().slice(0, 10);
}

export function groups(rows, key) {
  const found = new Map();
  for (const row of rows) found.set(row[key], [...(found.get(row[key]) || []), row]);
  return [...found];
}

// About five round numbers from low to high.
export function roundTicks(low, high) {
  const rough = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((multiple) => multiple * unit >= rough);
  const first = Math.ceil(low / step - 1e-9);
  const count = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length: count }, (_, k) => Number(((first + k) * step).toPrecision(10)));
}

// At most five dates, each the start of a day, a month or a year.
function dateTicks(low, high) {
  const months = (high - low) / DAY / 30.44;
  if (months < 2) {
    const step = DAY * [1, 2, 7, 14, 21].find((days) => (high - low) / DAY / days < 4);
    const first = Math.ceil(low / DAY) * DAY;
    const dates = Array.from({ length: Math.floor((high - first) / step) + 1 }, (_, k) => new Date(first + k * step));
    return dates.map((date) => [date, dateInWords(date).slice(0, -5)]);
  }
  const step = [1, 2, 3, 6, 12, 24, 60, 120, 240, 1200].find((size) => months / size < (size < 12 ? 4 : 6));
  const ticks = [];
  for (let month = Math.floor((12 * new Date(low).getUTCFullYear()) / step) * step; ; month += step) {
    const date = new Date(Date.UTC(Math.floor(month / 12), month % 12));
    if (date > high) return ticks;
    if (date >= low) ticks.push([date, dateInWords(date).slice(step < 12 ? 2 : -4)]);
  }
}

// The tables' times are on the study's clock. `used` says where now is on it.
export class Clock {
  constructor(model, used) {
    this.model = model;
    this.now = used.landmark;
    this.start = used.start && Date.parse(`${used.start.slice(0, 19)}Z`);
    this.isDated = Boolean(used.start);
    const unit = model.unit ? `${capital(model.unit)}s` : `Time (${model.clock})`;
    this.axis = this.isDated ? "Date" : `${unit} from now`;
  }

  instant(time) {
    return this.start + time * this.model.days * DAY;
  }

  // Whole days from today's date. A second is added, or rounding could put a midnight on the eve.
  date(time) {
    const days = Math.round((time - this.now) * this.model.days + 1e-6);
    return dateInWords(new Date(this.instant(this.now) + 1000 + days * DAY));
  }

  length(span) {
    return this.model.unit ? counted(short(span), this.model.unit) : `${short(span)} (${this.model.clock})`;
  }

  // As in "Risk within 2 years, by 4 Jan 2029".
  within(time) {
    return `within ${this.length(time - this.now)}${this.isDated ? `, by ${this.date(time)}` : ""}`;
  }

  at(time) {
    return this.isDated ? `on ${this.date(time)}` : `in ${this.length(time - this.now)}`;
  }

  bare(time) {
    return this.isDated ? this.date(time) : this.length(time - this.now);
  }

  // Pairs of a time and its label.
  ticks(low, high) {
    if (!this.isDated) {
      return roundTicks(low - this.now, high - this.now).map((t) => [t + this.now, t ? short(t).replace("-", "−") : "now"]);
    }
    const ticks = dateTicks(this.instant(low), this.instant(high));
    return ticks.map(([date, label]) => [(date - this.start) / DAY / this.model.days, label]);
  }
}
