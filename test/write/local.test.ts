import { execFile } from "node:child_process";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { DEFAULT_ASPECTS, InputError, openWriter, type Round, type Writer, write } from "../../src/index.ts";
import { expectError } from "../expect-error.ts";
import { createTemporaryDirectory, writeTinyModel } from "../tiny-model.ts";
import { getTinyRun, TINY_THEMES } from "../tiny-task.ts";

const local = { device: "cpu", threads: 1 } as const;
const request = { prompt: "write a poem", seed: 1, aspectTokens: 8, maxTokens: 96 };
const TAGS = DEFAULT_ASPECTS.map(({ tag }) => tag);

describe("a run", () => {
  let writer: Writer;
  beforeAll(async () => {
    writer = await openWriter({ model: await getTinyRun(), local });
  });
  afterAll(() => writer.close());

  test("branching finds every theme, and each answer follows its plan", async () => {
    const { drafts, rounds, usage } = await writer.write({ ...request, branchFactor: 32 });
    expect(drafts.map(({ plan }) => plan.goal).sort()).toEqual(
      Object.keys(TINY_THEMES)
        .map((theme) => `tell about one ${theme}`)
        .sort(),
    );
    for (const { plan, answer, problem } of drafts) {
      expect(problem).toBeUndefined();
      expect(answer).toContain(plan.goal.split(" ").at(-1));
    }
    expect(rounds.map(({ candidates }) => candidates.length)).toEqual([32, 32, 32, 32, 32]);
    expect(usage.completionTokens).toBeGreaterThan(5 * 32);
  });

  test("rounds and growing drafts are streamed, and change nothing", async () => {
    const rounds: Round[] = [];
    const texts: string[][] = [[], []];
    const result = await writer.write({
      ...request,
      n: 2,
      onRound: (round) => rounds.push(round),
      onDraft: ({ index, answer }) => texts[index].push(answer),
    });
    expect(rounds).toEqual(result.rounds);
    for (const { index, answer } of result.drafts) {
      expect(new Set(texts[index]).size).toBeGreaterThan(3);
      expect(texts[index].every((text) => answer.startsWith(text))).toBe(true);
      expect(texts[index].at(-1)).toBe(answer);
    }
    expect(await writer.write({ ...request, n: 2 })).toEqual(result);
  });

  test("the seed is random unless given, and the reported seed reproduces the drafts", async () => {
    const plain = { ...request, mode: "plain", seed: undefined } as const;
    const first = await writer.write(plain);
    const second = await writer.write(plain);
    expect(first.seed).not.toBe(second.seed);
    expect(first.rounds).toEqual([]);
    expect((await writer.write({ ...plain, seed: first.seed })).drafts).toEqual(first.drafts);
  });

  test("a pinned aspect steers every draft", async () => {
    const { drafts } = await writer.write({
      ...request,
      pinned: { goal: "tell about one fox", info: "show that fox closely" },
    });
    expect(drafts.map(({ answer }) => answer.includes("fox"))).toEqual([true, true, true, true]);
  });

  test("more drafts avoid the earlier ones, even from the same seed", async () => {
    const twoDraftRequest = { ...request, n: 2, branchFactor: 32 };
    const earlier = (await writer.write(twoDraftRequest)).drafts;
    const later = (await writer.write({ ...twoDraftRequest, unlike: earlier })).drafts;
    expect(new Set([...earlier, ...later].map(({ plan }) => plan.goal)).size).toBe(4);
  });

  test("ranking sorts, keeps each draft's index, and puts unscored drafts last", async () => {
    const scores: Record<string, number> = { sea: -1, fox: 3, king: 2 };
    const rank = ({ answer }: { answer: string }) => scores[answer.split(" ")[1]];
    const unranked = await writer.write({ ...request, branchFactor: 32 });
    const { drafts } = await writer.write({ ...request, branchFactor: 32, rank });
    expect(drafts.map(({ score }) => score)).toEqual([3, 2, -1, undefined]);
    for (const { score, ...draft } of drafts) expect(draft).toEqual(unranked.drafts[draft.index]);
  });

  test("a fluency scorer takes the run's base model", async () => {
    const { drafts } = await writer.write({ ...request, n: 2, rank: { type: "fluency" } });
    expect(drafts[0].score).toBeGreaterThanOrEqual(drafts[1].score as number);
  });

  test("an abort ends one request and leaves the writer usable", async () => {
    const controller = new AbortController();
    const aborted = writer.write({
      ...request,
      signal: controller.signal,
      onRound: () => controller.abort(new Error("enough")),
    });
    await expect(aborted).rejects.toThrow("enough");
    expect((await writer.write({ ...request, n: 1 })).drafts).toHaveLength(1);
  });

  test("unknown aspects are rejected", async () => {
    await expectError(
      writer.write({ ...request, pinned: { mood: "sad" } }),
      "ERR_INVALID_SETTING",
      "mood",
      "goal, info",
    );
    const aspects = [{ tag: "mood", label: "Mood:" }];
    await expectError(writer.write({ ...request, aspects }), "ERR_INVALID_SETTING", "goal, info");
  });
});

test("a model with no cold start plans with the default aspects or custom ones", async () => {
  const writer = await openWriter({ model: await writeTinyModel(), local });
  const short = { ...request, n: 2, maxTokens: 4, aspectTokens: 4 };
  expect(writer.trained).toBe(false);
  expect(Object.keys((await writer.write(short)).drafts[1].plan)).toEqual(TAGS);
  const customResult = await writer.write({ ...short, aspects: [{ tag: "mood", label: "Mood:" }] });
  expect(Object.keys(customResult.drafts[1].plan)).toEqual(["mood"]);
  await writer[Symbol.asyncDispose]();
  await expect(writer.write(short)).rejects.toThrow("closed");
});

test.each([
  [{ prompt: " \n" }, /prompt.*empty/],
  [{ n: 0 }, /n: /],
  [{ n: 1e6 }, /256/],
  [{ temprature: 1 }, /temprature/],
])("%j fails schema validation before any model loads", async (options, message) => {
  const error = await write({ model: "missing.gguf", ...request, ...(options as object) }).catch((error) => error);
  expect(error).toBeInstanceOf(InputError);
  expect(error.message).toMatch(message);
});

test.each([
  [{ n: 8, branchFactor: 4 }, "ERR_INVALID_SETTING", /branchFactor.*8.*4/],
  [{ mode: "plain", pinned: { goal: "x" } }, "ERR_INVALID_SETTING", /plain.*pinned/],
  [{ unlike: [{ plan: {} }] }, "ERR_INVALID_SETTING", "unlike[0]"],
  [{}, "ERR_NOT_FOUND", "missing.gguf"],
])("%j is rejected with %s before any model loads", (options, code, value) =>
  expectError(write({ model: "missing.gguf", ...request, ...options }), code, value),
);

test("the command prints drafts, reads them with --unlike, and writes a drafts file", async () => {
  const directory = await createTemporaryDirectory();
  const main = join(import.meta.dirname, "../../src/cli/main.ts");
  const commonArguments = [
    main,
    "write",
    "--model",
    await getTinyRun(),
    "-n",
    "2",
    "--seed",
    "1",
    "--aspect-tokens",
    "8",
  ];
  const runCommand = (...args: string[]) =>
    promisify(execFile)(process.execPath, [...commonArguments, ...args], { cwd: directory });

  const { stdout } = await runCommand("write a poem", "--json");
  const { drafts } = JSON.parse(stdout);
  expect(Object.keys(drafts[1].plan)).toEqual(TAGS);
  await writeFile(join(directory, "earlier.json"), stdout);
  const more = await runCommand(
    "write a poem",
    "--unlike",
    "earlier.json",
    "--branch-factor",
    "32",
    "--pin",
    "pres=keep to single line",
  );
  expect(more.stdout).toMatch(/Draft 2\n {2}goal: tell about one/);
  expect(more.stdout).not.toContain(drafts[0].plan.goal);

  await writeFile(join(directory, "prompts.txt"), "write a song\n");
  await runCommand("--prompts", "prompts.txt", "-o", "out.jsonl");
  expect(JSON.parse(await readFile(join(directory, "out.jsonl"), "utf8")).drafts).toHaveLength(2);
  await expect(runCommand("--prompts", "prompts.txt")).rejects.toMatchObject({ code: 2 });
});
