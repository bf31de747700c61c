// Static checks of the docs against the product. test/integration runs and type-checks the examples.
import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";
import { parse } from "yaml";
import { createProgram } from "../../src/cli/program.ts";
import { listRecipes, loadConfig } from "../../src/pipeline/config/load.ts";
import { configSchema } from "../../src/pipeline/config/schema.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { listCommandTree, parseWithoutRunning } from "./commands.ts";
import { listCodeBlocks, listShellCommands, PAGES, ROOT, readPage, readProse } from "./pages.ts";

test.each(listShellCommands())("$page: dpwriter $line parses", ({ args }) => parseWithoutRunning(args));

test.each(listCodeBlocks(["yaml"]))("$location is a valid config, or a part of one", async ({ code }) => {
  const file = join(createTestDirectory({ "example.yaml": code }), "example.yaml");
  const layers = parse(code).extends ? [file] : ["laptop", file];
  await expect(loadConfig({ extends: layers, output: "runs/example" })).resolves.toHaveProperty("model");
});

const listAnchors = (page: string) =>
  [...readProse(page).matchAll(/^#+ (.*)$/gm)].map(([, title]) =>
    title
      .toLowerCase()
      .replace(/[^\p{L}\p{N}_ -]/gu, "")
      .replaceAll(" ", "-"),
  );

test.each(PAGES)("%s: links, paths, flags and scripts exist", (page) => {
  const findMatches = (pattern: RegExp, text = readPage(page)) => [...text.matchAll(pattern)].map(([, match]) => match);
  const brokenLinks = findMatches(/\]\((?!https?:)([^)]+)\)/g, readProse(page)).filter((link) => {
    const [path, anchor] = link.split("#");
    const target = path ? join(dirname(page), path) : page;
    return !existsSync(join(ROOT, target)) || (anchor !== undefined && !listAnchors(target).includes(anchor));
  });
  const paths = findMatches(/[` ]((?:src|test|bench|scripts|study)\/[\w/.-]+\.(?:tsx?|m?js|py))\b/g);
  const { scripts } = JSON.parse(readPage("package.json"));
  const flags = listCommandTree(createProgram()).flatMap(({ options }) => options.map(({ long }) => long));
  const named = findMatches(/`dpwriter ([^`]*)`/g, readProse(page)).flatMap((line) => line.match(/--[\w-]+/g) ?? []);
  expect([
    ...brokenLinks,
    ...paths.filter((path) => !existsSync(join(ROOT, path))),
    ...findMatches(/npm run ([\w:]+)/g).filter((name) => !(name in scripts)),
    ...named.filter((flag) => ![...flags, "--help"].includes(flag)),
  ]).toEqual([]);
});

test("the README's example is under ten lines", () => {
  expect(listCodeBlocks(["js"], ["README.md"])[0].code.trim().split("\n").length).toBeLessThan(10);
});

test("no page installs the package from a registry, where the name is not ours", () => {
  expect(PAGES.filter((page) => /\b(install|i|add)( -\S+)* dpwriter(?![\w./-])/.test(readPage(page)))).toEqual([]);
});

test("the README lists every page, and the training page every recipe", () => {
  expect(PAGES.slice(1).filter((page) => !readPage("README.md").includes(`](${page})`))).toEqual([]);
  const named = (recipe: string) =>
    [recipe, recipe.split("/").at(-1)].some((name) => readPage("docs/training.md").includes(`\`${name}\``));
  expect(listRecipes().filter((recipe) => !named(recipe))).toEqual([]);
});

test("the config page's tables have the schema's keys, and no others", () => {
  function listKeys(schema, path: string[]): string[] {
    if (schema.def.innerType) return listKeys(schema.def.innerType, path);
    // These two have separate pages.
    if (!schema.shape || ["data", "tinker"].includes(path.join())) return [path.join(".")];
    return Object.entries(schema.shape).flatMap(([key, inner]) => listKeys(inner, [...path, key]));
  }
  const firstCells = readPage("docs/config.md").match(/^\| `[a-z][^|]*/gm);
  const listed = firstCells.flatMap((cell) => cell.match(/[\w.]+/g));
  expect(listed.sort()).toEqual(listKeys(configSchema, []).sort());
});
