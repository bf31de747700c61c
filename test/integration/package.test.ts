// The packed package, installed by npm outside the checkout: the command line, the types, a recipe and the studio.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, globSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { listCodeBlocks, ROOT, readPage } from "../cli/pages.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";

const project = await createTemporaryDirectory();
const BIN = join(project, "node_modules/.bin/dpwriter");
// Omit the variables in which `npm run` forwards the checkout's settings, to match a user's shell.
const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^npm_(package|lifecycle)_/.test(name)));

function exec(program: string, ...args: string[]) {
  try {
    return execFileSync(program, args, { cwd: project, env, encoding: "utf8", stdio: "pipe" });
  } catch (cause) {
    // tsc reports on stdout.
    throw new Error(`${cause.message}\n${cause.stdout}`);
  }
}
const runCli = (...args: string[]) => exec(BIN, ...args);

beforeAll(() => {
  writeFileSync(join(project, "package.json"), '{ "private": true, "type": "module" }');
  // `prepare` compiles dist/, which the other tests do not need.
  const tarball = exec("npm", "pack", ROOT, "--silent").trim().split("\n").at(-1);
  const types = `@types/node@${JSON.parse(readPage("package.json")).devDependencies["@types/node"]}`;
  exec("npm", "install", "--prefer-offline", "--engine-strict", "--no-audit", "--no-fund", `./${tarball}`, types);
});
afterAll(() => rmSync(project, { recursive: true }));

function runPageExample(page: string) {
  writeFileSync(join(project, "example.mjs"), listCodeBlocks(["js"], [page])[0].code);
  return exec(process.execPath, "example.mjs").trim().split("\n");
}

test("the install compiles nothing, and includes no development dependency", () => {
  const absent = [
    "node-llama-cpp/llama/localBuilds",
    "node-llama-cpp/llama/llama.cpp",
    "koffi/build",
    "vite",
    "typescript",
  ];
  expect(absent.filter((path) => existsSync(join(project, "node_modules", path)))).toEqual([]);
  expect(runCli("--version").trim()).toBe(JSON.parse(readPage("package.json")).version);
});

test("the install omits ggml's CUDA packages", () => {
  expect(globSync("node_modules/**/@node-llama-cpp/*", { cwd: project }).join()).toMatch(process.arch);
  expect(globSync("node_modules/**/@node-llama-cpp/*cuda*", { cwd: project })).toEqual([]);
});

test("every example in the manual type-checks", () => {
  // An excerpt leaves out its import, and the reader's own function.
  const prelude = 'import { run } from "dpwriter"; declare function myScore(...texts: string[]): number;';
  const files = listCodeBlocks(["js", "ts"]).map(({ location, code }) => {
    const name = `${location.replace(/\W/g, "-")}.ts`;
    writeFileSync(join(project, name), /^\s*import /m.test(code) ? code : prelude + code);
    return name;
  });
  writeFileSync(
    join(project, "wrong.ts"),
    'import { write } from "dpwriter";\n// @ts-expect-error\nwrite({ prompt: 1 });',
  );
  const flags = ["--noEmit", "--strict", "--module", "nodenext", "--types", "node"];
  const tsc = join(ROOT, "node_modules/typescript/bin/tsc");
  expect(exec(process.execPath, tsc, ...flags, "wrong.ts", ...files)).toBe("");
});

test("the studio serves its page, the page's files and the recipes", async () => {
  const child = spawn(BIN, ["studio", "--port", "0"], { cwd: project, env });
  onTestFinished(() => void child.kill("SIGKILL"));
  await once(child, "spawn");
  const url = new URL(`${await once(child.stdout, "data")}`.match(/http\S+/)[0]);
  const page = await (await fetch(url)).text();
  const files = [...page.matchAll(/(?:src|href)="([^"]+)"/g)].map(([, path]) => path);
  expect(files.join()).toMatch(/\.js\b/);
  for (const path of files) expect((await fetch(new URL(path, url))).status, path).toBe(200);
  const headers = { authorization: url.hash.replace("#token=", "Bearer ") };
  expect((await (await fetch(new URL("/api/recipes", url), { headers })).json()).recipes).toContain("quickstart");
});

test("a shipped recipe finds its data, and dry-runs", () => {
  const { sft, rl, memory } = JSON.parse(runCli("run", "quickstart", "--dry-run", "--json"));
  expect(Math.min(sft.rows, rl.rows)).toBeGreaterThan(100);
  // SmolLM2-135M takes 270 MB in 16 bits, and the reward's embedder comes on top.
  expect(memory.parts.weights).toBeGreaterThan(300e6);
  expect(memory.peak).toBeLessThan(4e9);
});

test("the README's example writes with the real model", () => {
  expect(runPageExample("README.md").join(" ")).toMatch(/(\w+\W+){8}/);
});

test("the architecture page's loop lowers the loss", () => {
  const losses = runPageExample("docs/architecture.md").map(Number);
  expect(losses[2]).toBeLessThan(losses[0]);
});

test("the quick start's recipe, with fewer steps, trains the real model and writes with it", () => {
  const sft = ["sft.steps=2", "sft.batchSize=2", "limits.responseTokens=160"];
  const rl = ["rl.steps=1", "rl.promptsPerStep=1", "rl.groupSize=2", "rl.branching={branchFactor: 4, aspectTokens: 6}"];
  const settings = [...sft, ...rl, "rl.reward.calibrate=false", "check=null"];
  const { output, rl: checkpoint } = JSON.parse(runCli("run", "quickstart", ...settings, "--json"));
  expect(checkpoint).toMatch(/step-000001$/);
  const [step] = readFileSync(join(output, "rl", "metrics.jsonl"), "utf8")
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));
  expect(step["sampling/sampling_logp_difference/mean"]).toBeLessThan(0.1);
  const { drafts } = JSON.parse(
    runCli("write", "Write a toast.", "-n", "2", "--max-tokens", "80", "--model", output, "--json"),
  );
  expect(drafts.map(({ plan }) => Object.keys(plan)[0])).toEqual(["goal", "goal"]);
});

test("doctor names the kernels in use, and the CPU passes its self-test", () => {
  const { kernels, devices } = JSON.parse(runCli("doctor", "--json"));
  // A tuned build is dropped if it is no faster, but it must have been built, and must have passed its self-test.
  expect(kernels.note).toMatch(
    process.platform === "linux" && process.arch === "x64" ? /a build for this CPU multiplies/ : /only x86-64/,
  );
  expect(devices[0].gigaflops).toBeGreaterThan(0);
});
