// Writing with a hosted model that reasons, or whose content filter stops some requests.
import { describe, expect, test } from "vitest";
import { write } from "../../src/index.ts";
import { range } from "../../src/util/numbers.ts";
import {
  createChatEvents,
  createErrorResponse,
  type MockRequest,
  setUpMockServer,
} from "../clients/openai/mock-server.ts";

const ASPECTS = [
  { tag: "mood", label: "Mood:" },
  { tag: "form", label: "Form:" },
];
const REQUEST = { prompt: "A poem", aspects: ASPECTS };
const DRAFT = "The tide came in.";

function createReply({ prompt, index }: MockRequest) {
  const optionCount = Number(prompt.match(/List (\d+)/)?.[1] ?? 0);
  const options = range(optionCount).map((option) => ["a", "b", "c", "d"].map((w) => w + index + option).join(" "));
  return optionCount > 0 ? JSON.stringify({ options }) : DRAFT;
}

describe("a reasoning model", () => {
  const usage = { prompt_tokens: 1, completion_tokens: 9, completion_tokens_details: { reasoning_tokens: 8 } };

  test.each([
    ["no text", 2000, createChatEvents("", "length")],
    ["no text", 10_000, createChatEvents("", "length")],
    ["a count of reasoning tokens", 2000, [...createChatEvents("The", "length"), { usage }]],
    ["a reasoning field", 2000, [{ choices: [{ delta: { reasoning: "Hm" } }] }, ...createChatEvents("The", "length")]],
  ])("that returns %s below %d tokens still plans and writes", async (_, requiredTokens, events) => {
    const server = await setUpMockServer((request) => {
      if (request.body.max_tokens) return createErrorResponse(400, "Unsupported parameter: 'max_tokens'");
      return request.body.max_completion_tokens < requiredTokens ? { events } : createReply(request);
    });
    const { drafts } = await write({ model: server.url, ...REQUEST, n: 2 });
    const plan = { mood: expect.stringMatching(/^a\d/), form: expect.stringMatching(/^a\d/) };
    expect(drafts).toEqual(range(2).map((index) => ({ index, plan, reasoning: "", answer: DRAFT, cut: false })));
  });

  test("whose context is too small for a raised limit gives the truncated draft", async () => {
    const server = await setUpMockServer(({ body }) =>
      body.max_tokens > 1024
        ? createErrorResponse(400, "over the context length")
        : { events: createChatEvents("<think>Hm</think>The", "length") },
    );
    const { drafts } = await write({ model: server.url, prompt: "A poem", n: 1, mode: "plain" });
    expect(drafts).toMatchObject([{ answer: "The", cut: true }]);
  });

  test("whose repeated request is filtered reports the filter", async () => {
    const server = await setUpMockServer(({ body }) => ({
      events: createChatEvents("", body.max_tokens > 1024 ? "content_filter" : "length"),
    }));
    await expect(write({ model: server.url, prompt: "A poem", n: 1, mode: "plain" })).rejects.toThrow(/filter/);
  });

  test("is not assumed when a reply without reasoning reaches maxTokens", async () => {
    const server = await setUpMockServer(() => ({ events: createChatEvents("The", "length") }));
    await write({ model: server.url, prompt: "A poem", n: 1, mode: "plain", maxTokens: 50 });
    expect(server.requests.map(({ body }) => body.max_tokens)).toEqual([50]);
  });
});

describe("a content filter", () => {
  const FILTERED = { events: createChatEvents("Once", "content_filter") };

  test("that stops one draft leaves the other four", async () => {
    let draftCount = 0;
    const server = await setUpMockServer((request) =>
      createReply(request) === DRAFT && ++draftCount === 3 ? FILTERED : createReply(request),
    );
    const { drafts } = await write({ model: server.url, ...REQUEST, n: 5 });
    expect(drafts.filter(({ answer, problem }) => answer === DRAFT && !problem)).toHaveLength(4);
    expect(drafts.filter(({ problem }) => problem)).toMatchObject([
      { answer: "", problem: expect.stringContaining("filter") },
    ]);
  });

  test("that stops one plan's options leaves that aspect of that plan empty", async () => {
    let formCount = 0;
    const server = await setUpMockServer((request) =>
      request.prompt.includes('settle is "Form:"') && ++formCount === 2 ? FILTERED : createReply(request),
    );
    const { drafts } = await write({ model: server.url, ...REQUEST, n: 5 });
    expect(drafts.map(({ answer }) => answer)).toEqual(Array(5).fill(DRAFT));
    expect(drafts.filter(({ plan }) => plan.form === "")).toHaveLength(1);
  });

  test("that stops every draft is an error", async () => {
    const server = await setUpMockServer(({ prompt }) => (prompt === "A poem" ? FILTERED : "OK"));
    await expect(write({ model: server.url, prompt: "A poem", mode: "plain" })).rejects.toThrow(/filter/);
  });

  test("in front of a prefix server affects only the drafts that it stops", async () => {
    let remainingFailureCount = 1;
    const server = await setUpMockServer(
      ({ path, body }) => {
        if (path === "/apply-template") return { json: { prompt: "" } };
        if (body.temperature > 0 && remainingFailureCount-- > 0) return createErrorResponse(400, "flagged");
        return { events: [{ content: DRAFT, stop_type: "eos", tokens_evaluated: 1, tokens_predicted: 1 }] };
      },
      { ownedBy: "llamacpp" },
    );
    const options = { model: server.url, prompt: "A poem", n: 3, mode: "plain" } as const;
    const { drafts } = await write(options);
    const outcomes = drafts.map(({ answer, problem }) => problem ?? answer).sort();
    expect(outcomes).toEqual([expect.stringContaining("flagged"), DRAFT, DRAFT]);
    remainingFailureCount = 3;
    await expect(write(options)).rejects.toThrow("flagged");
  });
});

test.each([
  [
    "xAI's HTTP 403",
    createErrorResponse(403, "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO"),
  ],
  ["an HTTP 403 from a guardrail", createErrorResponse(403, "Request blocked by guardrail")],
  ["DashScope's error event", { events: [{ error: { code: "data_inspection_failed", message: "Rejected" } }] }],
  ["OpenAI's error event", { events: [{ error: { code: "invalid_prompt", message: "Against our usage policy" } }] }],
  ...["PROHIBITED_CONTENT", "RECITATION", "BLOCKLIST", "SPII", "guardrail_intervened"].map((reason) => [
    `the finish reason ${reason}`,
    { events: createChatEvents("Once", reason) },
  ]),
])("a filter that stops one draft with %s leaves the other four, and is not retried", async (_, response) => {
  const server = await setUpMockServer(({ index }) => (index === 2 ? response : DRAFT));
  const { drafts } = await write({ model: server.settings(), prompt: "A poem", n: 5, mode: "plain" });
  expect(drafts.filter(({ answer, problem }) => answer === DRAFT && !problem)).toHaveLength(4);
  expect(drafts.filter(({ problem }) => problem)).toMatchObject([{ answer: "" }]);
});
