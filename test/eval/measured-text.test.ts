// Every entry point measures the same text, and embeds it once.
import { hash } from "node:crypto";
import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { openResultCache } from "../../src/eval/harness/result-cache.ts";
import { compare, diversity, equivalent, evaluate, score } from "../../src/index.ts";
import { createDraftSet } from "../../src/studio/draft-set.ts";
import { range } from "../../src/util/numbers.ts";
import { createEmbeddingResponse, setUpMockServer } from "../clients/openai/mock-server.ts";
import { createTestDirectory, editJson } from "../model/scratch.ts";
import { toJsonLines } from "./benchmarks.ts";

const ANSWER = "the café lit five lamps at dusk";
const DRAFTS = [
  { answer: ANSWER },
  { answer: ANSWER.normalize("NFD") },
  { answer: `<think>\nquite other words\n</think>\n\n${ANSWER}` },
  { answer: `other reasoning</think>${ANSWER.replace("fi", "\ufb01")}` },
  { answer: "zq vx kkj", problem: "<goal> is out of place" },
  { answer: "<think>cut off while reasoning" },
];

/** Different texts get nearly orthogonal vectors. */
async function startEmbedder() {
  const computeVector = (text: string) => [...hash("sha512", text, "buffer")].map((byte) => byte - 127.5);
  const server = await setUpMockServer(({ body }) => createEmbeddingResponse(body.input.map(computeVector)));
  return { settings: server.settings(), getInputs: () => server.requests.flatMap(({ body }) => body.input) };
}

test.each([
  ["lists of drafts", [{ instruction: "Write.", drafts: DRAFTS }]],
  ["a row for each draft", DRAFTS.map((draft) => ({ prompt: "Write.", ...draft }))],
])("diversity and eval count four copies in %s", async (_, rows) => {
  const path = join(createTestDirectory({ "drafts.jsonl": toJsonLines(rows) }), "drafts.jsonl");
  for (const { metrics } of [await diversity({ texts: path }), await evaluate({ benchmark: "custom", from: path })]) {
    expect([metrics.distinct2.value, metrics.words.value]).toEqual([25, 7]);
  }
});

test("the library and the studio count four copies", async () => {
  expect((await diversity({ texts: [{ prompt: "Write.", answers: DRAFTS }] })).metrics.distinct2.value).toBe(25);
  expect(createDraftSet(DRAFTS).measures).toMatchObject({ distinct: 25, words: 7 });
});

test("a column named problem that holds the prompt marks nothing as malformed", async () => {
  const rows = ["one answer", "another answer"].map((answer) => ({ problem: "Solve it.", answer }));
  expect(
    (await diversity({ texts: join(createTestDirectory({ "rows.jsonl": toJsonLines(rows) }), "rows.jsonl") })).answers,
  ).toBe(2);
});

test("scorers and equivalence tests receive the answer alone, in NFC", async () => {
  const prompt = { instruction: "Write." };
  const responses = DRAFTS.slice(1, 3).map(({ answer }) => answer);
  const path = join(
    createTestDirectory({ "length.mjs": "export default ({ answer }) => answer.length;" }),
    "length.mjs",
  );
  const items = responses.map((answer) => ({ prompt, answer }));
  expect(await score({ items, quality: { type: "module", path } })).toEqual([ANSWER.length, ANSWER.length]);
  const equivalence = { type: "embedding", model: (await startEmbedder()).settings, threshold: 0.9 };
  expect(await equivalent({ prompt, pairs: [responses], equivalence })).toEqual([true]);
});

test.each(["diversity", "custom", "novelty-bench"])("%s embeds each answer once for Emb and classes", async (name) => {
  const { settings, getInputs } = await startEmbedder();
  const answers = range(30).map((index) => `this is answer number ${index} of the group`);
  const directory = createTestDirectory({
    "rows.jsonl": toJsonLines([{ id: "1", prompt: "Write.", generations: answers }]),
  });
  const path = join(directory, "rows.jsonl");
  const models = { embedder: settings, equivalence: { type: "embedding", model: settings, threshold: 0.9 } };
  const { metrics } = await (name === "diversity"
    ? diversity({ texts: path, ...models })
    : evaluate({ benchmark: name, from: path, output: join(directory, "out"), ...models }));
  expect((metrics.classes ?? metrics.distinct).value).toBe(30);
  expect(getInputs().toSorted()).toEqual(answers.toSorted());
});

test("an Emb that release 0.1.0 cached is not reused, and its result is flagged in a comparison", async () => {
  const { settings: embedder } = await startEmbedder();
  const answers = ["a fox", "the sea"];
  const directory = createTestDirectory({ "rows.jsonl": toJsonLines([{ prompt: "Write.", answers }]) });
  const runs = ["old", "new"].map((name) => join(directory, name));
  mkdirSync(join(runs[1], "eval"), { recursive: true });
  const cache = await openResultCache(join(runs[1], "eval/cache.jsonl"));
  await cache.getOrCompute(["emb", embedder, "mock", answers], async () => 0);
  await cache.close();
  for (const output of runs) {
    const { metrics } = await evaluate({ benchmark: "custom", from: join(directory, "rows.jsonl"), output, embedder });
    expect(metrics.emb.value).toBeGreaterThan(50);
  }
  expect((await compare({ runs })).benchmarks[0].warnings).toEqual([]);
  editJson(join(runs[0], "eval/custom/result.json"), ({ setup }) => delete setup.embedderInput);
  expect((await compare({ runs })).benchmarks[0].warnings).toEqual([expect.stringMatching(/^old: .*only the start/)]);
});
