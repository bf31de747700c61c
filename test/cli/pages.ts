// The manual's pages, and the examples in them.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";

export const ROOT = join(import.meta.dirname, "../..");
const DOCS = readdirSync(join(ROOT, "docs")).filter((name) => name.endsWith(".md"));
export const PAGES = ["README.md", "CHANGELOG.md", ...DOCS.map((name) => `docs/${name}`)];

const FENCED_BLOCK_PATTERN = /^( *)```(\w*)\n(.*?)^\1```$/gms;

export const readPage = (page: string) => readFileSync(join(ROOT, page), "utf8");
export const readProse = (page: string) => readPage(page).replace(FENCED_BLOCK_PATTERN, "");

export function listCodeBlocks(languages: string[], pages = PAGES) {
  return pages.flatMap((page) => {
    const text = readPage(page);
    const matches = [...text.matchAll(FENCED_BLOCK_PATTERN)].filter(([, , language]) => languages.includes(language));
    return matches.map(({ 3: code, index }) => ({
      page,
      location: `${page}:${text.slice(0, index).split("\n").length}`,
      code,
    }));
  });
}

export const splitShellWords = (line: string) =>
  line.match(/(?:"[^"]*"|'[^']*'|\S)+/g).map((word) => word.replace(/"([^"]*)"|'([^']*)'/g, "$1$2"));

/** Each `dpwriter …` line of the shell blocks: its arguments, and the file that stdout is redirected to. */
export function listShellCommands(pages = PAGES) {
  return listCodeBlocks(["sh"], pages).flatMap(({ page, code }) =>
    [...code.replaceAll("\\\n", "").matchAll(/^ *(?:npx )?dpwriter (.*)$/gm)].map(([, rest]) => {
      const [line, outputFile] = rest.replace(/ +# .*/, "").split(" > ");
      return { page, line, args: splitShellWords(line), outputFile };
    }),
  );
}
