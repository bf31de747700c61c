import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, truncateSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import * as fc from "fast-check";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { createChatModel, type Generate, stripReasoning } from "../../src/clients/chat-model.ts";
import { openChatServer } from "../../src/clients/openai/chat.ts";
import { openResponseCache } from "../../src/clients/response-cache.ts";
import { range } from "../../src/util/numbers.ts";
import { expectError } from "../expect-error.ts";
import { createChatRequest, createTemporaryCachePath } from "./openai/helpers.ts";
import { createErrorResponse, setUpMockServer } from "./openai/mock-server.ts";

/** Returns `texts` in order, and then repeats the last one. */
function createMockGenerate(...texts: string[]) {
  let callCount = 0;
  return vi.fn<Generate>(async (_request, signal) => {
    const text = texts[Math.min(callCount++, texts.length - 1)];
    return sleep(1, { text, stop: "stop" as const, promptTokens: 2, completionTokens: 1 }, { signal });
  });
}

function acceptOnlyGood({ text }: { text: string }) {
  if (text !== "good") throw new Error(`${text} is not good`);
  return text;
}

describe("reply validation", () => {
  test("a rejected reply is retried with another seed and temperature, and is not cached", async () => {
    const cache = createTemporaryCachePath();
    const generate = createMockGenerate("poor", "poor", "good");
    const chat = await createChatModel("m", generate, { cache });
    expect(await chat.ask(createChatRequest("hi", { accept: acceptOnlyGood, seed: 7, temperature: 0 }))).toEqual({
      value: "good",
    });
    const sent = generate.mock.calls.map(([request]) => request);
    expect(sent.map(({ temperature }) => temperature)).toEqual([0, 0.5, 0.5]);
    expect([sent[0].seed, new Set(sent.map(({ seed }) => seed)).size]).toEqual([7, 3]);
    expect(chat.getUsage()).toEqual({ calls: 3, cachedCalls: 0, promptTokens: 6, completionTokens: 3 });
    expect(readFileSync(cache, "utf8")).not.toContain("poor");
  });

  test("the third failure is reported, and mentions that the reply was truncated", async () => {
    const truncatedGeneration = {
      text: "<think>On and on",
      stop: "length",
      promptTokens: 1,
      completionTokens: 50,
    } as const;
    const chat = await createChatModel("m", async () => truncatedGeneration);
    const { failure } = await chat.ask(createChatRequest("hi", { accept: acceptOnlyGood }));
    expect(failure).toMatch(/is not good.*truncated.* 50 tokens/);
    expect(chat.getUsage().calls).toBe(3);
  });

  test.each([
    ["<think>\nHm.\n</think>\n\nYes", "Yes"],
    ["\n<think>Hm.</think>Yes </think>", "Yes </think>"],
    ["Opened by the template.\n</think>\n\nYes", "Yes"],
    ["<think>Never closed", ""],
    ["<thi", ""],
    ["The answer has a stray </think> in it. Score: 2", "The answer has a stray </think> in it. Score: 2"],
    ["Use <think>\n</think>\n tags", "Use <think>\n</think>\n tags"],
    ["  An indented poem", "  An indented poem"],
  ])("the text of %j is %j", (reply, text) => expect(stripReasoning(reply)).toBe(text));
});

describe("identical requests", () => {
  test("share one in-flight request, unless their seeds differ", async () => {
    const chat = await createChatModel("m", createMockGenerate("a", "b"));
    const results = await Promise.all([1, 1, 1, 2].map((seed) => chat.ask(createChatRequest("hi", { seed }))));
    expect(results).toEqual([..."aaab"].map((value) => ({ value })));
    expect(chat.getUsage()).toMatchObject({ calls: 2, cachedCalls: 2 });
  });

  test("continue when the first caller aborts", async () => {
    const chat = await createChatModel("m", createMockGenerate("a", "b", "c"));
    const first = new AbortController();
    const calls = [first.signal, undefined, undefined].map((signal) => chat.ask(createChatRequest("hi"), signal));
    first.abort();
    await expect(calls[0]).rejects.toThrow();
    expect(await Promise.all(calls.slice(1))).toEqual([{ value: "b" }, { value: "b" }]);
  });
});

describe("the cache", () => {
  test("is keyed by every input that affects a reply", async () => {
    const cache = createTemporaryCachePath();
    const ask = async (name: string, identity: unknown, overrides = {}) => {
      const chat = await createChatModel(name, createMockGenerate("a"), { cache, identity });
      await chat.ask(createChatRequest("hi", overrides));
      await chat.close();
      return chat.getUsage().cachedCalls;
    };
    expect([await ask("m", 1), await ask("m", 1), await ask("n", 1), await ask("m", 2)]).toEqual([0, 1, 0, 0]);
    for (const field of ["temperature", "topK", "topP", "minP", "maxTokens", "seed", "schema"]) {
      expect(await ask("m", 1, { [field]: 0.5 }), field).toBe(0);
    }
  });

  test("replaces a cached reply that is no longer accepted", async () => {
    const chat = await createChatModel("m", createMockGenerate("poor", "good", "other"), {
      cache: createTemporaryCachePath(),
    });
    await chat.ask(createChatRequest("hi"));
    expect(await chat.ask(createChatRequest("hi", { accept: acceptOnlyGood }))).toEqual({ value: "good" });
    expect(await chat.ask(createChatRequest("hi"))).toEqual({ value: "good" });
  });

  test("truncated at any byte, loses only the partial record and accepts new ones", async () => {
    const file = createTemporaryCachePath();
    const texts = fc.array(fc.string({ unit: "binary" }), { minLength: 1, maxLength: 4 });
    const property = fc.property(texts, fc.nat(), async (texts, offset) => {
      writeFileSync(file, "");
      const before = await openResponseCache(file);
      const recordEnds = [readFileSync(file).length];
      for (const [i, text] of texts.entries()) {
        before.put(`k${i}`, { text, stop: "stop" });
        recordEnds.push(readFileSync(file).length);
      }
      before.close();
      const size = recordEnds[0] + (offset % (recordEnds[texts.length] - recordEnds[0] + 1));
      truncateSync(file, size);
      const writer = await openResponseCache(file);
      const other = await openResponseCache(file);
      writer.put("new", { text: "雨", stop: "length" });
      other.put("newer", { text: "夜", stop: "stop" });
      const after = await openResponseCache(file);
      const expectedTexts = texts.map((text, i) => (recordEnds[i + 1] <= size ? text : undefined));
      expect(texts.map((_, i) => after.get(`k${i}`)?.text)).toEqual(expectedTexts);
      expect([after.get("new"), after.get("newer")?.text]).toEqual([{ text: "雨", stop: "length" }, "夜"]);
      for (const cache of [writer, other, after]) cache.close();
    });
    await fc.assert(property, { seed: 1, numRuns: 60 });
  });

  test.each([
    ['{"prompt":"My own data"}\n', /not a response cache/],
    ['{"format":"dpwriter-replies","version":12}', /another version/],
  ])("rejects %j and does not modify it", async (content, message) => {
    const file = createTemporaryCachePath();
    writeFileSync(file, content);
    await expectError(openResponseCache(file), "ERR_INVALID_FORMAT", file, message);
    expect(readFileSync(file, "utf8")).toBe(content);
  });

  test("after a kill at 60 of 100 rate-limited calls, a rerun requests only the other 40", async () => {
    let responseCount = 0;
    let maxResponseCount = 60;
    const server = await setUpMockServer(({ index, prompt }) => {
      if (responseCount >= maxResponseCount) return { end: "stall" };
      if (index % 7 === 3) return createErrorResponse(429);
      responseCount++;
      return `Reply ${prompt}`;
    });
    const cache = createTemporaryCachePath();
    const settings = server.settings({ concurrency: 4 });
    const requests = range(100).map((i) => createChatRequest(`${i}`));

    const moduleUrl = new URL("../../src/clients/openai/chat.ts", import.meta.url);
    const childScript = `
      import { openChatServer } from "${moduleUrl}";
      const [settings, cache, requests] = JSON.parse(process.argv[1]);
      const chat = await openChatServer(settings, { cache });
      let completedCount = 0;
      for (const request of requests) {
        chat.ask({ ...request, accept: String }).then(() => ++completedCount === 60 && process.kill(process.pid, "SIGKILL"));
      }`;
    const input = JSON.stringify([settings, cache, requests]);
    const child = spawn(process.execPath, ["--input-type=module", "-e", childScript, input], { stdio: "inherit" });
    onTestFinished(() => void child.kill());
    await once(child, "exit");
    await vi.waitFor(() => expect(server.load.now).toBe(0));

    maxResponseCount = Number.POSITIVE_INFINITY;
    const chat = await openChatServer(settings, { cache });
    const results = await Promise.all(requests.map((request) => chat.ask(request)));
    expect(results).toEqual(range(100).map((i) => ({ value: `Reply ${i}` })));
    expect(chat.getUsage()).toMatchObject({ calls: 40, cachedCalls: 60 });
  });
});
