// Python's string literals, `repr` and `str.format`, which the benchmarks' judge prompts use.
import { FormatError } from "../../util/errors.ts";

const ESCAPES: Record<string, string> = { n: "\n", t: "\t", r: "\r", "\n": "", "\\": "\\", '"': '"', "'": "'" };
const LITERAL = /^\s*("""|'''|"|')((?:\\.|[^\\])*?)\1(\.strip\(\))?/s;

/** The string literal that follows the first match of `marker`. */
export function extractPythonString(source: string, marker: RegExp, file: string, description: string): string {
  const markerMatch = marker.exec(source);
  const literal = markerMatch && source.slice(markerMatch.index + markerMatch[0].length).match(LITERAL);
  if (!literal) throw new FormatError(`${file}: no string literal found for ${description}`);
  const text = literal[2].replace(/\\(.)/gs, (sequence, letter) => ESCAPES[letter] ?? sequence);
  return literal[3] ? text.trim() : text;
}

/** Python's `repr` of a dictionary of strings. */
export function formatPythonDict(fields: Record<string, string>): string {
  const pairs = Object.entries(fields).map((pair) => pair.map(formatPythonString).join(": "));
  return `{${pairs.join(", ")}}`;
}

function formatPythonString(text: string): string {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  const escaped = text.replace(/['\\]|(?! )[\p{C}\p{Z}]/gu, (character) => {
    if (character === "'" && quote !== "'") return character;
    const letter = Object.keys(ESCAPES).find((key) => ESCAPES[key] === character);
    const code = character.codePointAt(0) as number;
    const [prefix, width] = code < 0x100 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
    return `\\${letter ?? prefix + code.toString(16).padStart(width, "0")}`;
  });
  return quote + escaped + quote;
}

/** Python's `str.format`. It makes one pass, so braces in a substituted value are not expanded. */
export function fillTemplate(template: string, slots: Record<string, string>): string {
  const missingSlot = Object.keys(slots).find((name) => !template.includes(`{${name}}`));
  if (missingSlot) throw new FormatError(`The benchmark's judge prompt has no slot {${missingSlot}}`);
  return template.replace(/\{\{|\}\}|\{(\w+)\}/g, (match, name) =>
    name === undefined ? match[0] : Object.hasOwn(slots, name) ? slots[name] : match,
  );
}
