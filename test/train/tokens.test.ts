// The token ids that are trained on, and the loss mask.

import { expect, test } from "vitest";
import { grpo } from "../../src/method/algorithms/grpo.ts";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { noSelector } from "../../src/method/selectors.ts";
import { loadRenderer } from "../../src/model/chat/renderer.ts";
import { RolloutGenerator } from "../../src/rollout/generator.ts";
import { loadColdStart, loadPrompts } from "../../src/train/datasets.ts";
import { computeRolloutMetrics } from "../../src/train/rollout-metrics.ts";
import { generateRolloutGroup } from "../../src/train/rollouts.ts";
import { formatCsv, formatJsonl, getFixturePath, ROWS, writeTempFile } from "../data/helpers.ts";
import { writeTinyTokenizer } from "../model/tiny-tokenizer.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import { collectWarnings } from "./helpers.ts";

const LIMITS = { promptTokens: 1024, responseTokens: 1024 };
const prompt = { instruction: "Hi" };

async function createRenderer(layout = "plan", style = "qwen3", addsTokens = true) {
  const directory = await createTemporaryDirectory();
  await writeTinyTokenizer(directory, { style, words: ["ab"] });
  const format = { layout, aspects: DEFAULT_ASPECTS.slice(0, 1) };
  return loadRenderer(directory, { format, addsTokens, date: "2025-01-01" });
}

const getTrainedTokens = ({ tokens, trained }) => trained.map((position) => tokens[position]);

/** Continues each request with the tokens that `reply` returns for the continuation's index. */
const createSampler = (reply) => ({
  sample: async (requests) =>
    requests.map((request) =>
      request.seeds.map((_, i) => {
        const tokens = reply(request, i);
        return {
          tokens,
          logprobs: tokens.map(() => -1),
          stop: request.stops.includes(tokens.at(-1)) ? "stop" : "length",
        };
      }),
    ),
});

test.each(["chatml", "qwen3", "llama3"])(
  "%s: the last turn is trained with its reasoning, after sampling's prompt",
  async (style) => {
    const renderer = await createRenderer("plan+reasoning", style);
    const history = [
      { role: "user", content: "Before" },
      { role: "assistant", content: "<think>old</think>Earlier" },
    ];
    const example = {
      instruction: "Go on <think>",
      history,
      plan: { goal: "G" },
      reasoning: "R",
      answer: "A </think>",
    };
    const sequence = renderer.example(example);
    const response = getTrainedTokens(sequence);
    expect(sequence.tokens).toEqual([...renderer.prompt(example), ...response]);
    expect(response.at(-1)).toBe(renderer.chat.endOfTurn);
    expect(renderer.parse(response, false)).toEqual({
      plan: { goal: "G" },
      reasoning: "R",
      answer: "A </think>",
      cut: false,
    });
    // Typed tags are text: each tag's id comes once, in the response.
    const [open, close, ...plan] = renderer.tagIds;
    expect(sequence.tokens.filter((id) => renderer.tagIds.includes(id))).toEqual([open, ...plan, close]);
  },
);

test.each([true, false])(
  "branching keeps the sampled ids, and gives no forced one a policy loss (tags as tokens: %s)",
  async (addsTokens) => {
    const renderer = await createRenderer("plan", "chatml", addsTokens);
    const byteTokens = [...Buffer.from("ab")];
    expect(renderer.encode(["ab"])).toHaveLength(1);
    const body = [...byteTokens, ...renderer.encode([{ tag: "</goal>" }])];
    const ending = [...renderer.encode([{ tag: "</think>" }, "Story"]), renderer.chat.endOfTurn];
    const generator = new RolloutGenerator(
      createSampler(({ maxTokens }) => (maxTokens === 20 ? body : ending)),
      renderer,
    );
    const planSettings = { groupSize: 1, branchFactor: 1, selector: noSelector, aspectTokens: 20 };
    const [draft] = (await generator.branch(prompt, planSettings, { temperature: 1, maxTokens: 99, seed: 0 })).drafts;
    expect(draft).toMatchObject({ plan: { goal: "ab" }, answer: "Story" });
    expect(getTrainedTokens(draft.trace)).toEqual([...body, ...ending]);
    const forced = draft.trace.tokens.slice(0, draft.trace.trained[0]);
    expect(renderer.example({ ...prompt, ...draft }).tokens.slice(0, forced.length)).toEqual(forced);
  },
);

test("the forced positions are the format's tags and labels, and a wrong closing tag is corrected", async () => {
  const renderer = await createRenderer("plan", "chatml");
  const ending = [...renderer.encode([{ tag: "</think>" }, "Story"]), renderer.chat.endOfTurn];
  const candidates = ["</think>", "</goal>"].map((tag) => renderer.encode(["a new idea here", { tag }]));
  const generator = new RolloutGenerator(
    createSampler(({ maxTokens }, i) => (maxTokens === 20 ? candidates[i] : ending)),
    renderer,
  );
  const planSettings = { groupSize: 1, branchFactor: 2, selector: noSelector, aspectTokens: 20 };
  const { drafts, formatCorrections } = await generator.branch(prompt, planSettings, {
    temperature: 1,
    maxTokens: 99,
    seed: 0,
  });
  const decodeForcedTokens = ({ tokens, scaffold }) =>
    renderer.tokenizer.decode(getTrainedTokens({ tokens, trained: scaffold }));
  expect(decodeForcedTokens(drafts[0].trace)).toBe("<think>\n<goal>Goal and audience:\n");
  expect(formatCorrections.map(decodeForcedTokens)).toEqual(["<think>\n<goal>Goal and audience:</goal>"]);
  expect(formatCorrections[0].trained).toEqual([]);
  expect(formatCorrections[0].tokens).toEqual(drafts[0].trace.tokens.slice(0, formatCorrections[0].tokens.length));
});

test("a sample truncated in its plan is malformed, one truncated in its answer is scored, and neither gets an end of turn", async () => {
  const renderer = await createRenderer();
  const completeResponse = getTrainedTokens(renderer.example({ ...prompt, plan: { goal: "x" }, answer: "Story" }));
  const replies = [
    completeResponse.slice(0, 9),
    completeResponse.slice(0, 9),
    completeResponse.slice(0, -2),
    ...Array(5).fill(completeResponse),
  ];
  const scoredAnswers = [];
  const scorer = { score: async (items) => items.map(({ answer }) => scoredAnswers.push(answer) && answer.length) };
  const rewardContext = { scorer, calibration: { scale: 1, offset: 0 }, method: grpo, preset: "default" };
  const generator = new RolloutGenerator(
    createSampler((_, i) => replies[i]),
    renderer,
  );
  const group = await generateRolloutGroup(generator, prompt, rewardContext, {
    groupSize: 8,
    temperature: 1,
    maxTokens: 99,
    seed: 0,
  });
  expect(scoredAnswers).toEqual(["Stor", ...Array(5).fill("Story")]);
  expect(group.samples.map(({ reward }) => reward)).toEqual([-1, -1, 4, 5, 5, 5, 5, 5]);
  expect(group.samples.map(({ trace }) => getTrainedTokens(trace))).toEqual(replies);
  expect(computeRolloutMetrics([group], { preset: "default", diversityWeight: 0.6, threshold: 10 })).toMatchObject({
    "completions/clipped_ratio": 3 / 8,
    well_formed: 6 / 8,
  });
});

test("a prompt over the limit is skipped and counted, never truncated, and no rows left is an error", async () => {
  const { warnings, onProgress } = collectWarnings();
  const context = { renderer: await createRenderer("answer"), limits: { ...LIMITS, promptTokens: 64 }, onProgress };
  const long = { prompt: "x".repeat(200), answer: "A" };
  const file = writeTempFile("rows.jsonl", formatJsonl([{ prompt: "Hi", answer: "A" }, long]));
  for (const load of [loadPrompts, loadColdStart]) {
    expect(await load(file, context)).toMatchObject({ rows: { length: 1 }, skipped: [{ line: 2 }] });
    await expect(load(writeTempFile("long.jsonl", formatJsonl([long])), context)).rejects.toThrow(
      "over limits.promptTokens (64)",
    );
  }
  expect(warnings[0]).toMatch(/Left out 1 of 2 rows:\n.*rows.jsonl:2: the prompt has/);
});

test("one chat gives the same ids and mask from every kind of file", async () => {
  const context = { renderer: await createRenderer("answer"), limits: LIMITS };
  const createTurns = (row, [role, content], names) =>
    Object.values(row).map((text, i) => ({ [role]: names[i], [content]: text }));
  const files = [
    writeTempFile(
      "a.jsonl",
      formatJsonl(
        ROWS.map((row) => ({ messages: createTurns(row, ["role", "content"], ["system", "user", "assistant"]) })),
      ),
    ),
    writeTempFile(
      "b.jsonl",
      formatJsonl(
        ROWS.map((row) => ({ conversations: createTurns(row, ["from", "value"], ["system", "human", "gpt"]) })),
      ),
    ),
    writeTempFile(
      "c.jsonl",
      formatJsonl(ROWS.map(({ system, prompt, story }) => ({ system, instruction: prompt, input: "", output: story }))),
    ),
    writeTempFile("d.csv", `\ufeff${formatCsv(ROWS)}`),
    getFixturePath("messages.parquet"),
  ];
  const expected = ROWS.map(({ system, prompt, story }) =>
    context.renderer.example({ system, instruction: prompt, answer: story }),
  );
  for (const file of files) expect((await loadColdStart(file, context)).rows, file).toEqual(expected);
});
