import { describe, expect, test, vi } from "vitest";
import { detectPrefixApi } from "../../../src/clients/openai/discover.ts";
import { openPrefixServer } from "../../../src/clients/openai/prefix.ts";
import type { PrefixApi } from "../../../src/clients/openai/settings.ts";
import { UsageTracker } from "../../../src/clients/usage.ts";
import { createErrorResponse, type MockRequest, type MockResponse, setUpMockServer } from "./mock-server.ts";

const TEMPLATE = "<user>hi<assistant>";
const request = { prefix: "<goal>", seeds: [0, 1, 2], maxTokens: 9, temperature: 0.7, stopTexts: ["</goal>"] };
/** By seed: the stop text, the end of turn, the token limit. */
const STOP_TYPES = ["word", "eos", "limit"];

/** Returns the response of the server `api`, with the field names of its source code. */
function createResponse(api: PrefixApi, { path, body }: MockRequest): MockResponse {
  const stopType = STOP_TYPES[body.seed ?? body.options?.seed];
  const reason = stopType === "limit" ? "length" : "stop";
  const template = `${TEMPLATE}<think>\n`;
  const createOpenAiResponse = (stopField: string) => ({
    events: [
      { choices: [{ text: "a", finish_reason: null }] },
      { choices: [{ text: " b", finish_reason: reason, [stopField]: { word: "</goal>", eos: 2 }[stopType] ?? null }] },
      { choices: [], usage: { prompt_tokens: 5, completion_tokens: 3 } },
      "[DONE]",
    ],
  });
  const counts = { tokens_evaluated: 5, tokens_predicted: 3 };
  const chunks = ["a", " b", ...(stopType === "word" ? ["</", "goal>\n"] : [])].map((response) => ({ response }));
  const done = stopType === "word" ? [] : [{ response: "", done_reason: reason, prompt_eval_count: 5, eval_count: 3 }];
  const routes: Record<PrefixApi, Record<string, MockResponse>> = {
    vllm: {
      "/tokenize": { json: { tokens: [7, 8] } },
      "/detokenize": { json: { prompt: template } },
      "/v1/completions": createOpenAiResponse("stop_reason"),
    },
    sglang: {
      "/tokenize": { json: { tokens: [7, 8] } },
      "/detokenize": { json: { text: body.skip_special_tokens === false ? template : "hi" } },
      "/v1/completions": createOpenAiResponse("matched_stop"),
    },
    "llama.cpp": {
      "/apply-template": { json: { prompt: template } },
      "/completion": {
        events: [
          ...["a", " b"].map((content) => ({ content, ...counts })),
          { content: "", stop_type: stopType, stopping_word: stopType === "word" ? "</goal>" : "", ...counts },
        ],
      },
    },
    ollama: {
      "/api/chat": { json: { _debug_info: { rendered_template: template } } },
      "/api/generate": {
        headers: { "content-type": "application/x-ndjson" },
        raw: [...chunks, ...done].map((event) => `${JSON.stringify(event)}\n`),
        end: stopType === "word" ? "stall" : undefined,
      },
    },
  };
  return routes[api][path] ?? createErrorResponse(404);
}

const IDS_AND_TAGS = { prompt: [7, 8], skip_special_tokens: false, max_tokens: 9, top_k: -1, min_p: 0, top_p: 1 };

describe.each([
  ["vllm", "vllm", IDS_AND_TAGS],
  ["sglang", "sglang", IDS_AND_TAGS],
  ["llama.cpp", "llamacpp", { n_predict: 9, top_k: 0, min_p: 0, preserved_tokens: ["<think>", "</think>", "</goal>"] }],
  ["ollama", "library", { raw: true, think: false, truncate: false, options: { num_predict: 9, top_k: 0, top_p: 1 } }],
] as const)("%s", (api, ownedBy, fields) => {
  test("is detected, renders a chat and distinguishes the three stop reasons", async () => {
    const server = await setUpMockServer((request) => createResponse(api, request), { ownedBy });
    expect(await detectPrefixApi(server.settings())).toBe(api);
    const writer = await openPrefixServer({ ...server.settings(), api });
    expect(await writer.render([{ role: "user", content: "hi" }])).toBe(TEMPLATE);

    const texts: string[][] = [[], [], []];
    const usageTracker = new UsageTracker();
    const callbacks = {
      onText: (i, text) => texts[i].push(text),
      onCount: (tokens) => usageTracker.recordCall(tokens),
    };
    expect(await writer.complete({ ...request, ...callbacks })).toEqual([
      { text: "a b", stop: "stop", stopText: "</goal>" },
      { text: "a b", stop: "stop" },
      { text: "a b", stop: "length" },
    ]);
    for (const partialTexts of texts) expect([partialTexts[0], partialTexts.at(-1)]).toEqual(["a", "a b"]);
    expect(server.requests.at(-1)?.body).toMatchObject(fields);
    for (const { path, body } of server.requests) if (path === "/tokenize") expect(body.add_special_tokens).toBe(false);
    const tokens = api === "ollama" ? [10, 10] : [15, 9];
    expect(usageTracker.getUsage()).toMatchObject({ calls: 3, promptTokens: tokens[0], completionTokens: tokens[1] });
    await vi.waitFor(() => expect(server.load.now).toBe(0));
  });
});

test("any other server has no prefix API", async () => {
  expect(await detectPrefixApi((await setUpMockServer(() => createErrorResponse(404))).settings())).toBeUndefined();
});

test("a continuation whose stream ends early is retried", async () => {
  const server = await setUpMockServer((request) => {
    const { events = [] } = createResponse("llama.cpp", request);
    return { events: request.index === 0 ? events.slice(0, 1) : events };
  });
  const writer = await openPrefixServer({ ...server.settings(), api: "llama.cpp" });
  expect(await writer.complete({ ...request, seeds: [1] })).toEqual([{ text: "a b", stop: "stop" }]);
});

test("a rejected continuation does not affect the others", async () => {
  const server = await setUpMockServer((request) =>
    request.body.seed === 2
      ? createErrorResponse(400, "It exceeds the context size")
      : createResponse("llama.cpp", request),
  );
  const writer = await openPrefixServer({ ...server.settings(), api: "llama.cpp" });
  expect(await writer.complete({ ...request, seeds: [1, 2] })).toEqual([
    { text: "a b", stop: "stop" },
    { text: "", stop: "stop", failure: expect.stringContaining("context size") },
  ]);
});
