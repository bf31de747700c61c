import { join } from "node:path";
import { Command } from "@commander-js/extra-typings";
import { expect, onTestFinished, test, vi } from "vitest";
import { addDataCommands } from "../../src/cli/commands/data.ts";
import * as stdout from "../../src/cli/stdout.ts";
import { inspectData } from "../../src/data/inspect.ts";
import { filterData } from "../../src/pipeline/data-jobs.ts";
import { run } from "../../src/pipeline/run.ts";
import { setUpMockServer } from "../clients/openai/mock-server.ts";
import { formatCsv, formatJsonl, getFixturePath, writeTempFile } from "../data/helpers.ts";
import { expectError } from "../expect-error.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { readJsonlRows, respondAsTeacher } from "../synthesis/helpers.ts";
import { createTinyConfig, getTinyRun, getTinyTask, TINY_PROMPTS } from "../tiny-task.ts";

const getScore = ({ instruction }) => TINY_PROMPTS.indexOf(instruction) ** 2;

test("the filter keeps the hard prompts, and samples again only for another model or scorer", async () => {
  const prompts = (await getTinyTask()).prompts;
  const config = await createTinyConfig({ model: await getTinyRun(), sft: undefined, data: { filter: { prompts } } });
  const scored = new Set();
  let isScorerFixed = false;
  function quality({ prompt }) {
    scored.add(prompt.instruction);
    return isScorerFixed || getScore(prompt) > 0 ? getScore(prompt) : undefined;
  }
  expect(await filterData({ config, quality })).toMatchObject({ prompts: 4, unscored: 1 });
  scored.clear();
  isScorerFixed = true;
  const { file } = await filterData({ config, quality });
  expect([...scored]).toEqual([TINY_PROMPTS[0]]);
  expect(readJsonlRows(file)).toEqual(TINY_PROMPTS.slice(0, 2).map((instruction) => ({ instruction })));
  await expect(filterData({ config, quality: () => 1 })).rejects.toThrow("No prompt's best score is under the mean");
}, 120_000);

test("a run builds, filters and trains, and then needs neither its teacher nor other settings", async () => {
  const server = await setUpMockServer(respondAsTeacher);
  const sources = writeTempFile(
    "rows.csv",
    formatCsv(TINY_PROMPTS.map((prompt) => ({ prompt, story: "the sea is cold" }))),
  );
  const config = await createTinyConfig({
    model: await getTinyRun(),
    limits: { responseTokens: 200 },
    data: { sources, teacher: server.settings(), filter: {} },
    sft: { data: undefined, steps: 1, learningRate: 1e-6, tokenLearningRate: 1e-6 },
    rl: { prompts: undefined, steps: 1 },
  });
  const quality = ({ prompt }) => getScore(prompt);
  const first = await run({ config, quality });
  expect(server.requests).toHaveLength(12);
  const hardPrompts = readJsonlRows(join(first.output, "data/rl-prompts.jsonl")).map(({ instruction }) => instruction);
  expect(hardPrompts).toEqual(TINY_PROMPTS.slice(0, 2));
  expect(await run({ config, quality, overrides: ["data.teacher=null"] })).toEqual(first);
  await expectError(
    run({ config, overrides: ["data.attempts=5"] }),
    "ERR_OUTPUT_CONFLICT",
    "data.attempts was 3, and is now 5",
  );
  await expectError(
    run({ config, overrides: ["data.filter.samples=2"] }),
    "ERR_OUTPUT_CONFLICT",
    "data.filter.samples was 4",
  );
  expect(server.requests).toHaveLength(12);
}, 120_000);

test("a chat with a system turn trains the same tokens from every format", async () => {
  const { model } = await getTinyTask();
  const inspectTokens = async (source) => (await inspectData({ source, model })).rows.map(({ tokens }) => tokens);
  const { rows } = await inspectData({ source: getFixturePath("messages.parquet") });
  const { system, instruction, answer } = rows.find((row) => row.system && !row.history);
  const turns = Object.entries({ system, user: instruction, assistant: answer });
  const names = { system: "system", user: "human", assistant: "gpt" };
  const sources = [
    writeTempFile("a.jsonl", formatJsonl([{ messages: turns.map(([role, content]) => ({ role, content })) }])),
    writeTempFile(
      "b.json",
      JSON.stringify([{ conversations: turns.map(([role, value]) => ({ from: names[role], value })) }]),
    ),
    writeTempFile("c.jsonl", formatJsonl([{ system, instruction, input: "", output: answer }])),
    writeTempFile("d.csv", `\ufeff${formatCsv([{ system, prompt: instruction, completion: answer }])}`),
  ];
  const [expected] = await inspectTokens(sources[0]);
  for (const source of sources) expect(await inspectTokens(source)).toEqual([expected]);
  expect(await inspectTokens(getFixturePath("messages.parquet"))).toContainEqual(expected);
  expect(expected.prompt.text).toContain(system);
  expect(expected.trained.text.slice(0, answer.length)).toBe(answer);
});

async function runDataCommand(...args: string[]) {
  const log = vi.spyOn(stdout, "writeStdout").mockImplementation(() => {});
  const progress = vi.spyOn(console, "error").mockImplementation(() => {});
  onTestFinished(() => void vi.restoreAllMocks());
  const program = new Command().exitOverride();
  addDataCommands(program);
  await program.parseAsync(["data", ...args], { from: "user" });
  progress.mockRestore();
  return log.mock.lastCall[0];
}

test("the command line goes from a spreadsheet to training data with no config", async () => {
  const server = await setUpMockServer(respondAsTeacher);
  const file = writeTempFile("mine.csv", "Brief;Final\nWrite about fog.;It came.\n;Lost.\nWrite about sun.;It left.\n");
  const source = [file, "--column", "instruction=Brief", "answer=Final"];
  expect(await runDataCommand("inspect", ...source)).toMatch(
    /instruction: Write about fog.*1 skipped:.*mine.csv:3: no prompt/s,
  );
  const build = [
    "build",
    ...source,
    "--teacher",
    server.url,
    "--sample",
    "1",
    "-o",
    join(createTestDirectory({}), "out"),
  ];
  expect(await runDataCommand(...build, "--dry-run")).toContain("1 rows need 3 calls");
  expect(server.requests).toEqual([]);
  const built = JSON.parse(await runDataCommand(...build, "--json"));
  expect(built).toMatchObject({ rows: 1, setAside: { unusable: 1 }, usage: { calls: 3 } });
  const shown = await runDataCommand("inspect", built.file, "--model", (await getTinyTask()).model);
  expect(shown).toMatch(/ {2}trained: +\d+ tokens\s+<think>\s+<goal>Goal and audience: The goal of it<\/goal>/);
  await expect(runDataCommand("build", "paper/data", "--sample", "5")).rejects.toThrow("names its own sources");
});
