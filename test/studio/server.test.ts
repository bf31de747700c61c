import { once } from "node:events";
import { appendFileSync, existsSync, symlinkSync } from "node:fs";
import { get } from "node:http";
import { join } from "node:path";
import { describe, expect, it, onTestFinished, vi } from "vitest";
import { sft } from "../../src/index.ts";
import { createDraftSet } from "../../src/studio/draft-set.ts";
import { startStudio } from "../../src/studio/server.ts";
import { createChatEvents, createErrorResponse, setUpMockServer } from "../clients/openai/mock-server.ts";
import { createTinyConfig, getTinyTask } from "../tiny-task.ts";
import { openStudio, writeFixture, writeRunFixture } from "./helpers.ts";

const WRITE_REQUEST = { prompt: "A poem", n: 2, temperature: 1, maxTokens: 50, pinned: {}, unlike: [], compare: false };

describe("access", () => {
  it("needs this launch's token for everything but the page", async () => {
    const [studio, other] = [await openStudio(), await openStudio()];
    const getStatus = async (headers) => (await fetch(`${studio.origin}/api/runs`, { headers })).status;
    expect([await getStatus({}), await getStatus(other.headers), await getStatus(studio.headers)]).toEqual([
      401, 401, 200,
    ]);
    const page = await fetch(studio.origin);
    expect(page.headers.get("content-security-policy")).toContain("default-src 'self'");
    expect(await page.text()).toContain("dpwriter studio");
  });

  it("rejects another Host or Origin, even with the token", async () => {
    const { origin, headers } = await openStudio();
    async function getStatus(extraHeaders) {
      const [response] = await once(
        get(`${origin}/api/runs`, { headers: { ...headers, ...extraHeaders } }),
        "response",
      );
      return response.resume().statusCode;
    }
    expect(await getStatus({ origin })).toBe(200);
    for (const extraHeaders of [{ host: "localhost.example" }, { origin: "http://127.0.0.1:1" }, { origin: "null" }]) {
      expect(await getStatus(extraHeaders)).toBe(403);
    }
  });

  it("reports a port that is in use", async () => {
    const { origin, runs } = await openStudio();
    await expect(startStudio({ runs, port: Number(new URL(origin).port) })).rejects.toThrow(/EADDRINUSE.*--port/);
  });

  it("reads nothing outside the runs directory, by name or by link", async () => {
    const { runs, json } = await openStudio();
    const outside = join(runs, "../outside");
    writeRunFixture(outside, 3);
    writeFixture(join(runs, "half/run.json"), {});
    symlinkSync(outside, join(runs, "linked"));
    symlinkSync(join(outside, "rl"), join(runs, "half/rl"));
    expect(await json("runs")).toMatchObject([{ name: "half", state: "failed" }]);
    for (const path of ["linked", "..%2Foutside", "half", "half/steps/1"]) {
      expect((await json(`runs/${path}`)).error).toMatch(/no run named|outside the runs directory/);
    }
  });
});

describe("runs", () => {
  it("returns curves and tables, omits a partial row, and changes the revision", async () => {
    const { runs, json } = await openStudio();
    writeRunFixture(join(runs, "秋"), 3);
    const [before] = await json("runs");
    expect(before).toMatchObject({ state: "stopped" });
    appendFileSync(join(runs, "秋/rl/metrics.jsonl"), '{"step":4,"kl":2}\n{"step":5,"k');
    expect((await json("runs"))[0].revision).not.toBe(before.revision);
    const { curves, tables } = await json("runs/秋");
    expect(curves.rl).toMatchObject({ step: [1, 2, 3, 4], well_formed: [1, 1, 1, null] });
    expect(tables[0].cells).toEqual({ EAD: { value: "61.23", interval: "[58.00, 64.50]" } });
  });

  it("reports a run as finished only once it has been evaluated, so that one stopped before that can be resumed", async () => {
    const { runs, json } = await openStudio();
    const { prompts } = await getTinyTask();
    const evaluation = { benchmark: "custom", prompts, samples: 2, maxTokens: 8, embedder: false };
    const config = await createTinyConfig({
      output: join(runs, "a"),
      sft: { steps: 1 },
      rl: undefined,
      eval: [evaluation],
    });
    await sft({ config });
    const getState = async () => (await json("runs"))[0].state;
    expect(await getState()).toBe("stopped");
    await json("runs/a/resume", {});
    await expect.poll(getState, { timeout: 60_000 }).toBe("finished");
    expect((await json("runs/a")).tables).toMatchObject([{ title: "custom" }]);
  });

  it("reloads the recipe to resume a run that failed before its first stage", async () => {
    const { runs, json } = await openStudio();
    const getError = async () => (await json("runs"))[0].error;
    writeFixture(join(runs, "own.yaml"), "{ model: ./first, sft: { data: ./rows.csv } }");
    await json("runs", { name: "a", recipe: "own.yaml" });
    await expect.poll(getError, { timeout: 20_000 }).toContain("first");
    writeFixture(join(runs, "own.yaml"), "{ model: ./second, sft: { data: ./rows.csv } }");
    await json("runs/a/resume", {});
    await expect.poll(getError, { timeout: 20_000 }).toContain("second");
  });

  it("starts only listed recipes, with listed settings, in a new directory", async () => {
    const { runs, json } = await openStudio();
    writeRunFixture(join(runs, "taken"), 1);
    writeFixture(join(runs, "../outside.yaml"), "model: x");
    writeFixture(join(runs, "own.yaml"), "model: x");
    expect((await json("recipes")).recipes).toEqual(expect.arrayContaining(["own.yaml", "quickstart"]));
    const invalidRequests = [
      [{ recipe: "../outside.yaml" }, /neither a shipped recipe/],
      [{ variant: join(runs, "../outside.yaml") }, /neither a shipped recipe/],
      [{ name: "../new" }, /name: use up to/],
      [{ name: "taken" }, /exists already/],
      [{ overrides: { output: "x" } }, /output/],
      [{ overrides: { "rl.method": "./method.js" } }, /rl.method/],
      [{ overrides: { "rl.steps": 0 } }, /rl.steps/],
      [{}, /nothing to train/],
    ] as const;
    for (const [change, message] of invalidRequests) {
      expect((await json("runs", { name: "new", recipe: "own.yaml", ...change })).error).toMatch(message);
    }
    expect(existsSync(join(runs, "new"))).toBe(false);
  });
});

it("measures a set's diversity without its malformed drafts", () => {
  const createDraft = (answer: string, problem?: string) => ({ plan: {}, reasoning: "", answer, cut: false, problem });
  const wellFormedDrafts = [createDraft("the sea is cold"), createDraft("the sea is deep")];
  expect(createDraftSet([...wellFormedDrafts, createDraft("xq zv", "</think> is missing")]).measures).toEqual(
    createDraftSet(wellFormedDrafts).measures,
  );
});

describe("writing", () => {
  async function openStudioWithServer(script, settings = {}) {
    const server = await setUpMockServer(script);
    const studio = await openStudio({ models: [{ url: server.url, api: "chat", retries: 0, ...settings }] });
    const [{ id }] = await studio.json("models");
    return { ...studio, server, request: { ...WRITE_REQUEST, model: id } };
  }

  it("rejects unlisted models, empty prompts and oversized requests", async () => {
    const { send, server, request } = await openStudioWithServer(() => createErrorResponse(500));
    expect(await (await send("write", { ...request, model: server.url })).text()).toContain("neither a run");
    expect((await send("write", { ...request, prompt: " " })).status).toBe(400);
    expect((await send("write", { ...request, prompt: "x".repeat(5 << 20) })).status).toBe(413);
    expect(server.requests).toEqual([]);
  });

  it("hides the API key from the browser, even when the server echoes it", async () => {
    vi.stubEnv("STUDIO_TEST_KEY", "made-up-key-12345");
    onTestFinished(() => void vi.unstubAllEnvs());
    const echoKey = ({ headers }) => createErrorResponse(401, `Not valid: ${headers.authorization}`);
    const { send, server, request } = await openStudioWithServer(echoKey, { apiKeyEnv: "STUDIO_TEST_KEY" });
    const responseText = (await (await send("models")).text()) + (await (await send("write", request)).text());
    expect(server.requests[0].headers.authorization).toContain("made-up-key-12345");
    expect(responseText).toContain('"type":"error"');
    expect(responseText).not.toContain("made-up-key-12345");
  });

  it("cancels when the connection closes", async () => {
    const { send, server, request } = await openStudioWithServer(() => ({
      events: createChatEvents("So").slice(0, 2),
      end: "stall",
    }));
    const page = new AbortController();
    // `fetch` closes the connection of an unread response once that is garbage-collected.
    const body = (await send("write", request, page.signal)).text();
    await expect.poll(() => server.load.now, { timeout: 20_000 }).toBeGreaterThan(0);
    page.abort();
    await expect(body).rejects.toThrow(/abort/);
    await expect.poll(() => server.load.now, { timeout: 20_000 }).toBe(0);
  });
});
