import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { exportModel, write, writeAll } from "../../src/index.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { createChatEvents, createErrorResponse, setUpMockServer } from "../clients/openai/mock-server.ts";
import { writeTinyCheckpoint } from "../export/helpers.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { writeScriptedModel } from "../scripted-model.ts";

const local = { device: "cpu", threads: 1 } as const;
const request = { prompt: "Write a story.", seed: 1, local };
const SENTENCE = "The keeper lit the lamp and the sea went on. ";
const FLAGGED = { problem: "repetition loop", cut: false };
const CYCLE = { Rain: [" falls"], " falls": [" on"], " on": [" falls"] };

describe("a local model", () => {
  const openAsGguf = async (model: string) =>
    join(
      (await exportModel({ model, format: "gguf", output: join(createTestDirectory(), "gguf") })).output,
      "model.gguf",
    );

  test.each([
    ["a directory", async (model: string) => model],
    ["a GGUF file", openAsGguf],
    ["a checkpoint", (model: string) => writeTinyCheckpoint(model, { steps: 0 })],
  ])("in %s that always loops is stopped early and flagged", async (_name, convert) => {
    const model = await convert(await writeScriptedModel({ "\n": ["Rain"], ...CYCLE }));
    const { drafts, usage } = await write({ ...request, model, n: 2, mode: "plain", maxTokens: 4000 });
    expect(drafts).toMatchObject([FLAGGED, FLAGGED]);
    expect(drafts[0].answer.split(" ").length).toBeLessThan(60);
    // Eight attempts together stay under the limit of one.
    expect(usage.completionTokens).toBeGreaterThan(8 * 32);
    expect(usage.completionTokens).toBeLessThan(4000);
  });

  test("that sometimes loops is resampled reproducibly, and its other drafts are unchanged", async () => {
    const model = await writeScriptedModel({ "\n": ["Rain", "Sun", "Fog", "Snow"], ...CYCLE });
    const options = { ...request, model, n: 8, mode: "plain", topP: 1 } as const;
    const firstAttempts = (await write({ ...options, maxTokens: 2 })).drafts.map(({ answer }) => answer);
    expect(firstAttempts).toContain("Rain falls");
    const { drafts } = await write(options);
    const expected = firstAttempts.map((answer) =>
      answer === "Rain falls" ? expect.stringMatching(/^(Sun|Fog|Snow)$/) : answer,
    );
    expect(drafts.map(({ answer }) => answer)).toEqual(expected);
    expect((await write(options)).drafts).toEqual(drafts);
  });

  test("is sampled to the token limit in RL's rollouts", async () => {
    const model = await writeScriptedModel({ "\n": ["Rain"], ...CYCLE });
    await using registry = new ModelRegistry({ local });
    const { writer } = await registry.openGenerator(model);
    const [rollout] = await writer.sample({ instruction: "a" }, 1, { temperature: 1, seed: 1, maxTokens: 200 });
    expect([rollout.trace.trained.length, rollout.problem]).toEqual([200, undefined]);
  });
});

describe("a server", () => {
  /** Never ends, so a test finishes only if the client disconnects. */
  const ENDLESS_CHAT = { events: createChatEvents(SENTENCE.repeat(20)).slice(0, -3), end: "stall" } as const;

  test("that chats is disconnected in a loop, and the draft is resampled from the same plan", async () => {
    const draftPrompts: string[] = [];
    const server = await setUpMockServer(({ prompt }) => {
      if (prompt.includes("List"))
        return JSON.stringify({ options: ["a calm evening at sea", "one wild night of storm"] });
      return draftPrompts.push(prompt) === 1 ? ENDLESS_CHAT : `Piece for ${prompt}`;
    });
    const rounds = [];
    const latestAnswers = new Map();
    const { drafts } = await write({
      ...request,
      model: server.url,
      n: 2,
      branchFactor: 2,
      aspects: [{ tag: "mood", label: "Mood:" }],
      onRound: (round) => rounds.push(round),
      onDraft: ({ index, answer }) => latestAnswers.set(index, answer),
    });
    expect(draftPrompts.slice(2)).toEqual([draftPrompts[0]]);
    expect(rounds).toHaveLength(1);
    for (const { index, plan, answer, problem } of drafts) {
      expect([problem, answer]).toEqual([undefined, expect.stringContaining(plan.mood)]);
      expect(latestAnswers.get(index)).toBe(answer);
    }
  });

  test("that continues a prefix is disconnected in a loop of an unspaced script", async () => {
    const event = { content: "守塔人又一次点亮了灯。", tokens_evaluated: 1, tokens_predicted: 1 };
    const server = await setUpMockServer(
      ({ path, body }) => {
        if (path === "/apply-template") return { json: { prompt: "[a]" } };
        if (body.n_predict <= 16) return { events: [{ ...event, stop_type: "limit" }] };
        return { events: Array(40).fill(event), end: "stall" };
      },
      { ownedBy: "llamacpp" },
    );
    const planning = { aspects: [{ tag: "mood", label: "Mood:" }], pinned: { mood: "calm" } };
    const { drafts } = await write({ ...request, ...planning, model: server.url, n: 1 });
    expect(drafts).toMatchObject([{ ...FLAGGED, plan: { mood: "calm" } }]);
  });

  test("that rejects the resamples leaves the flagged draft and the others", async () => {
    const server = await setUpMockServer(
      ({ index }) => [ENDLESS_CHAT, "The end."][index] ?? createErrorResponse(400, "too long"),
    );
    const { drafts } = await write({ ...request, model: server.url, n: 2, mode: "plain" });
    expect(drafts.map(({ problem }) => problem).sort()).toEqual([FLAGGED.problem, undefined]);
  });

  test("is asked once for a chant, and four times for a loop, which the drafts file flags", async () => {
    const server = await setUpMockServer(() => SENTENCE.repeat(12));
    const directory = createTestDirectory({ "prompts.csv": "prompt\nWrite a chant.\nWrite a story.\n" });
    const prompts = join(directory, "prompts.csv");
    const output = join(directory, "drafts.jsonl");
    await writeAll({ model: server.url, prompts, output, n: 1, mode: "plain", concurrency: 1 });
    const lines = readFileSync(output, "utf8")
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line));
    expect(lines.map(({ drafts, usage }) => [drafts[0].problem, usage.calls])).toEqual([
      [undefined, 1],
      [FLAGGED.problem, 4],
    ]);
  });
});
