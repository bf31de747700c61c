import { describe, expect, test } from "vitest";
import type { Message } from "../../src/method/prompt.ts";
import { openEmbeddingServer } from "../../src/scoring/embedders/server.ts";
import { openRewardServer } from "../../src/scoring/scorers/reward-server.ts";
import { range } from "../../src/util/numbers.ts";
import { createWarningLog } from "../clients/openai/helpers.ts";
import { createEmbeddingResponse, createErrorResponse, setUpMockServer } from "../clients/openai/mock-server.ts";

const BOS = "§";
const toTokenIds = (text: string) => [...text].map((character) => character.charCodeAt(0));
const toText = (ids: number[]) => String.fromCharCode(...ids);

/** A token is a character, and an answer that is a number scores that number. */
async function startRewardServer(
  api: "vllm" | "sglang",
  { templateBos = BOS, tokenizerBos = BOS, old = false, labels = 1 },
) {
  const server = await setUpMockServer(({ path, body }) => {
    if (path === "/tokenize") {
      const outdated = old && api === "sglang";
      const turns = body.messages?.map(({ role, content }: Message) => `<${outdated ? "user" : role}>${content}|`);
      const opening = body.add_generation_prompt || outdated ? "<assistant>" : "";
      const text = turns ? templateBos + turns.join("") + opening : body.prompt;
      return { json: { tokens: toTokenIds((body.add_special_tokens === false ? "" : tokenizerBos) + text) } };
    }
    if (path !== "/classify") return createErrorResponse(404);
    const text = toText(api === "vllm" ? body.input : body.input_ids);
    if (text.length > 200) return createErrorResponse(400, "The input is longer than the model's context length");
    const raw = Number(text.match(/>(-?\d+)\|$/)?.[1] ?? 2);
    if (api === "sglang") return { json: { embedding: Array(labels).fill(raw) } };
    const score = body.use_activation === false && !old ? raw : 1 / (1 + Math.exp(-raw));
    return { json: { data: [{ index: 0, probs: Array(labels).fill(score) }] } };
  });
  const lastText = () => {
    const { body } = server.requests[server.requests.length - 1];
    return toText(body.input ?? body.input_ids);
  };
  return { settings: { ...server.settings(), api }, lastText };
}

describe.each(["vllm", "sglang"] as const)("a reward model on %s", (api) => {
  const prompt = { system: "Be brief.", instruction: "Go" };

  test("gives raw scores, and none for an answer that is too long", async () => {
    const { warnings, onProgress } = createWarningLog();
    const scorer = await openRewardServer((await startRewardServer(api, {})).settings, { onProgress });
    const items = ["-4", "3", "x".repeat(200), "25"].map((answer) => ({ prompt, answer }));
    expect(await scorer.score(items)).toEqual([-4, 3, undefined, 25]);
    expect(warnings).toEqual([expect.stringContaining("context length")]);
  });

  test.each([
    [BOS, BOS, BOS],
    ["", BOS, BOS],
    [BOS, "", BOS],
    ["", "", ""],
  ])(
    "with %j from the template and %j from the tokenizer, reads %j first",
    async (templateBos, tokenizerBos, first) => {
      const { settings, lastText } = await startRewardServer(api, { templateBos, tokenizerBos });
      await (await openRewardServer(settings)).score([{ prompt, answer: "7" }]);
      expect(lastText()).toBe(`${first}<user>Go|<assistant>7|`);
    },
  );

  test("is rejected where its scores would be wrong", async () => {
    const [old, classifier] = [
      await startRewardServer(api, { old: true }),
      await startRewardServer(api, { labels: 2 }),
    ];
    await expect(openRewardServer(old.settings)).rejects.toThrow(api === "vllm" ? /squashes/ : /finished conversation/);
    await expect(openRewardServer(classifier.settings)).rejects.toThrow(/2 outputs/);
  });
});

describe("an embedding server", () => {
  test("gives unit vectors in the texts' order, in batches that fit", async () => {
    const server = await setUpMockServer(({ body: { input } }) => {
      if (input.length > 10 || input.includes("")) return createErrorResponse(400, "Bad input");
      const data = input.map((text: string, index: number) => ({ index, embedding: [Number(text), 2] }));
      return { json: { data: data.reverse() } };
    });
    const embedder = await openEmbeddingServer(server.settings());
    const vectors = await embedder.embed(range(70).map((i) => (i === 0 ? "" : `${i}`)));
    expect(vectors).toEqual(range(70).map((i) => Float32Array.of(i / Math.hypot(i, 2), 2 / Math.hypot(i, 2))));
    expect(await embedder.embed([])).toEqual([]);
  });

  test("names the text that it rejects", async () => {
    const server = await setUpMockServer(({ body: { input } }) =>
      input.includes("Long")
        ? createErrorResponse(500, "input (3002 tokens) is too large to process")
        : createEmbeddingResponse(input.map(() => [1])),
    );
    const embedder = await openEmbeddingServer(server.settings());
    await expect(embedder.embed(["a", "b", "Long", "c"])).rejects.toThrow(/"Long".*too large/);
  });

  test.each([
    [[[1]], /1 vectors for 2 texts/],
    [[[1], [0]], /zeros/],
    [[[1], [Number.NaN]], /unexpected shape/],
    [[[1], [1, 1]], /of 1 and of 2/],
  ])("that sends %j is an error", async (vectors, message) => {
    const embedder = await openEmbeddingServer(
      (await setUpMockServer(() => createEmbeddingResponse(vectors))).settings({ retries: 0 }),
    );
    await expect(embedder.embed(["a", "b"])).rejects.toThrow(message);
  });
});
