// Opens pages in the system's Chromium. Any request, console message or exception fails the test.

const assert = require("node:assert/strict");
const { after, test } = require("node:test");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const MIB = 1 << 20;
const PATIENCE_MS = 120_000;

const launched = chromium.launch({ executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium" });
after(async () => (await launched).close());

/** A page, read only when it has finished drawing. */
class Report {
  /** @param {import("playwright-core").Page} page */
  constructor(page) {
    this.page = page;
  }

  /** @param {string} selector */
  async find(selector) {
    await this.page.waitForSelector("#page[aria-busy=false]");
    return this.page.locator(selector);
  }

  /** @param {string} selector */
  async texts(selector) {
    return (await (await this.find(selector)).allInnerTexts()).map((text) =>
      text.replace(/\s+/g, " ").trim(),
    );
  }

  /** @param {string} selector */
  async text(selector) {
    return (await this.texts(selector)).join("\n");
  }

  /** @param {string} selector */
  async click(selector) {
    await (await this.find(selector)).click();
  }

  /**
   * @param {string} selector
   * @param {string} text
   */
  async type(selector, text) {
    await (await this.find(selector)).fill(text);
  }

  /**
   * @param {string} selector
   * @param {string | number} option Its label or its place.
   */
  async choose(selector, option) {
    await (
      await this.find(selector)
    ).selectOption(typeof option === "string" ? { label: option } : { index: option });
  }

  /** @param {string[]} keys */
  async press(...keys) {
    for (const key of keys) {
      await this.find("body");
      await this.page.keyboard.press(key);
    }
  }

  /** @param {string} selector */
  async focus(selector) {
    await (await this.find(selector)).focus();
  }

  /** The flame graph's total, unrounded. */
  async total() {
    return Number(await (await this.find("#stacks-caption strong")).getAttribute("data-value"));
  }

  /** The flame graph's pixels. */
  async picture() {
    return (await this.find("#flame-canvas")).evaluate((canvas) =>
      /** @type {HTMLCanvasElement} */ (canvas).toDataURL(),
    );
  }

  /** @param {string} path A row of the ledger. */
  row(path) {
    return this.text(`[data-path="${path}"]`);
  }

  /** The sections that are shown. */
  async sections() {
    return this.texts("section.card:visible h2");
  }
}

/**
 * Defines a test on a page in the working folder.
 * @param {string} file
 * @param {string} name
 * @param {(report: Report) => Promise<void>} check
 * @param {import("playwright-core").BrowserContextOptions} [options]
 */
function onPage(file, name, check, options) {
  test(name, async () => {
    const page = await (await launched).newPage(options);
    page.setDefaultTimeout(PATIENCE_MS);
    const url = pathToFileURL(file).href;
    /** @type {string[]} */
    const faults = [];
    page.on(
      "request",
      (request) => request.url() === url || faults.push(`request: ${request.url()}`),
    );
    page.on("console", (message) => faults.push(`console: ${message.text()}`));
    page.on("pageerror", (error) => {
      faults.push(`exception: ${error.stack}`);
      // The page will not finish drawing, so there is no use in waiting for it.
      page.close();
    });
    try {
      await page.goto(url);
      await check(new Report(page));
    } finally {
      await page.close();
      assert.deepEqual(faults, []);
    }
  });
}

module.exports = { MIB, onPage };
