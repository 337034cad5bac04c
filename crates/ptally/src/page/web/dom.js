// Builds elements. Strings only ever become text nodes or attribute values, never markup.

import { amount } from "./format.js";

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */

/**
 * Replaces the content of `parent`.
 * @template {Element} E
 * @param {E} parent
 * @param {Child[]} children Those that are false or missing are left out.
 */
export function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) if (child) parent.append(child);
  return parent;
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 */
export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, String(value));
  }
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function html(tag, attributes, ...children) {
  return fill(set(document.createElement(tag), attributes), children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes, ...children) {
  return fill(
    set(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes),
    children,
  );
}

/**
 * An element of page.html.
 * @template {HTMLElement} E
 * @param {string} id
 * @param {new () => E} type
 */
export function typed(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`the page has no element ${id}`);
  return element;
}

/** @param {string} id */
export function byId(id) {
  return typed(id, HTMLElement);
}

/**
 * @param {string} text
 * @param {() => void} act
 */
export function linkButton(text, act) {
  const button = html("button", { type: "button", class: "link" }, text);
  button.onclick = act;
  return button;
}

/**
 * Text in which `this` is code.
 * @param {string} text
 */
export function prose(text) {
  return text.split("`").map((piece, i) => (i % 2 ? html("code", {}, piece) : piece));
}

/**
 * The same for a phrase that may lack its capital and its full stop.
 * @param {string} text
 */
export function sentence(text) {
  const capitalized = text.replace(/^[a-z]+(?= )/, (word) => word[0].toUpperCase() + word.slice(1));
  return prose(capitalized.endsWith(".") ? capitalized : `${capitalized}.`);
}

/**
 * A signed figure, coloured by its sign.
 * @param {number} value
 * @param {Metric["unit"]} unit
 */
export function changeOf(value, unit) {
  const tone = value > 0 ? "more" : value < 0 ? "less" : "quiet";
  return html("span", { class: `number ${tone}` }, amount(value, unit, true));
}

/** @param {string} band */
export function swatch(band) {
  return html("span", { class: "swatch", style: `background: var(--${band})` });
}

/**
 * Runs the action for a key, if there is one, in place of the browser's own.
 * @param {KeyboardEvent} event
 * @param {Record<string, () => void>} actions
 */
export function onKey(event, actions) {
  if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]();
}

/**
 * Calls `redraw` whenever the width of `element` changes.
 * @param {Element} element
 * @param {() => void} redraw
 */
export function onResize(element, redraw) {
  let width = element.clientWidth;
  new ResizeObserver(() => {
    if (width !== element.clientWidth) requestAnimationFrame(redraw);
    width = element.clientWidth;
  }).observe(element);
}

export function isDark() {
  const { theme } = document.documentElement.dataset;
  return theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}
