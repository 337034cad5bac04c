// Numbers as the terminal shows them.

/** Keeps a number and its unit on one line. */
const JOIN = "\u00a0";
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/** @param {number} bytes */
export function size(bytes) {
  let [value, unit] = [Math.abs(bytes), 0];
  for (; value >= 1023.95 && unit + 1 < SIZE_UNITS.length; unit++) value /= 1024;
  return `${bytes < 0 ? "−" : ""}${value.toFixed(unit === 0 ? 0 : 1)}${JOIN}${SIZE_UNITS[unit]}`;
}

/** @param {number} millis */
export function duration(millis) {
  const seconds = Math.floor(millis / 1000);
  if (millis > 0 && millis < 1) return `${Math.round(millis * 1000)}${JOIN}µs`;
  if (seconds < 1) return `${Math.floor(millis)}${JOIN}ms`;
  if (seconds < 60) return `${(millis / 1000).toFixed(2)}${JOIN}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}${JOIN}min ${seconds % 60}${JOIN}s`;
  return `${Math.floor(seconds / 3600)}${JOIN}h ${Math.floor(seconds / 60) % 60}${JOIN}min`;
}

/** @param {number} n */
export function count(n) {
  return String(Math.round(n))
    .replace(/\B(?=(\d{3})+$)/g, ",")
    .replace("-", "−");
}

/**
 * @param {number} n
 * @param {string} noun In the singular.
 */
export function plural(n, noun) {
  return `${count(n)} ${noun}${Math.abs(n) === 1 ? "" : "s"}`;
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  return `${(whole === 0 ? 0 : (100 * part) / whole).toFixed(1)}%`;
}

/**
 * A figure of a metric.
 * @param {number} value
 * @param {Metric["unit"]} unit
 * @param {boolean} [isChange] Whether to write its sign even if it is positive.
 */
export function amount(value, unit, isChange = false) {
  const sign = value < 0 ? "−" : isChange && value > 0 ? "+" : "";
  const magnitude = Math.abs(value);
  if (unit === "bytes") return sign + size(magnitude);
  return sign + (unit === "nanoseconds" ? duration(magnitude / 1e6) : count(magnitude));
}

/**
 * The standard error, with a space before it; nothing for an exact figure.
 * @param {number} variance
 * @param {Metric["unit"]} unit
 */
export function standardError(variance, unit) {
  return variance >= 1 ? ` ± ${amount(Math.sqrt(variance), unit)}` : "";
}

/** @param {string} path */
export function baseName(path) {
  return path.slice(path.lastIndexOf("/") + 1);
}
