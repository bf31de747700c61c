import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import * as api from "../src/index.ts";

const readProjectFile = (path: string) => readFileSync(new URL(`../${path}`, import.meta.url), "utf8");
const extractNames = (cell: string) => [...cell.matchAll(/`(\w+)[^`]*`/g)].map(([, name]) => name);

/** The cells of each row of the page's tables with this first heading. */
function getTableRows(heading: string) {
  const tables = readProjectFile("docs/api.md").match(new RegExp(`^\\| ${heading} .*(\\n\\|.*)+`, "gm")) ?? [];
  return tables.flatMap((table) => table.split("\n").slice(2)).map((row) => row.slice(1, -1).split(/(?<!\\)\|/));
}

test("docs/api.md lists each exported value once, and no other", () => {
  const listed = getTableRows("Export").flatMap(([first]) => extractNames(first));
  expect(listed.sort()).toEqual(Object.keys(api).sort());
});

test("docs/api.md lists each exported type once, and no other", () => {
  const lists = [...readProjectFile("src/index.ts").matchAll(/^export (?:type )?\{([^}]*)\}/gm)];
  const names = lists.flatMap(([, list]) => list.match(/\w+/g));
  const types = names.filter((name) => name !== "type" && !(name in api));
  const listed = getTableRows("(Export|Option)").flatMap((cells) => extractNames(cells.at(-1)));
  expect(listed.sort()).toEqual(types.sort());
});
