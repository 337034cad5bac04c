import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target/"] },
  js.configs.recommended,
  {
    rules: {
      eqeqeq: "error",
      "no-var": "error",
      "prefer-const": ["error", { destructuring: "all" }],
    },
  },
  { ignores: ["crates/ptally/src/**"], languageOptions: { globals: globals.node } },
  {
    // The browser tests and the benchmark also hand functions to the page.
    files: ["crates/ptally/src/page/web/*.js", "crates/ptally/tests/page/**", "xtask/**"],
    languageOptions: { globals: globals.browser },
  },
  {
    files: ["crates/ptally/src/page/web/*.js"],
    rules: {
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "The target's text must never be parsed as markup. Build elements with dom.js.",
        })),
      ],
    },
  },
];
