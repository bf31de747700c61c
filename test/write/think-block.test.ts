// A model's own think block must reach no answer, scorer or judge, whichever command and kind of model produced it.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { openChatServer } from "../../src/clients/openai/chat.ts";
import { evaluate, exportModel, filterData, run, write } from "../../src/index.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { createChatEvents, setUpMockServer } from "../clients/openai/mock-server.ts";
import { createTestDirectory, editJson } from "../model/scratch.ts";
import { createChatTemplate, writeScriptedModel } from "../scripted-model.ts";

const local = { device: "cpu", threads: 1 } as const;
const PREFILL_TEMPLATE = createChatTemplate("'<think>'");
/** A forced empty think block ends in "\n" too, so the model thinks even after one. */
const THINKING = {
  "\n": ["<think>"],
  "<think>": ["secret"],
  secret: ["</think>"],
  "</think>": ["Rain"],
  Rain: [" falls", " stops"],
};

const MODELS = {
  "opens the block itself": () => writeScriptedModel(THINKING),
  "has a template that opens the block": () => writeScriptedModel(THINKING, PREFILL_TEMPLATE),
  async "has special think tokens"() {
    const directory = await writeScriptedModel(THINKING);
    editJson(join(directory, "tokenizer.json"), ({ added_tokens }) => {
      for (const token of added_tokens) token.special = true;
    });
    return directory;
  },
};

function writePrompts() {
  const path = join(createTestDirectory(), "prompts.jsonl");
  writeFileSync(path, ["a", "b", "c", "d"].map((instruction) => `${JSON.stringify({ instruction })}\n`).join(""));
  return path;
}

const readJsonLines = (path: string) =>
  readFileSync(path, "utf8")
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));
const ANSWER = expect.stringMatching(/^Rain (falls|stops)$/);

describe.each(Object.entries(MODELS))("a local model that %s", (_name, writeModel) => {
  test("writes the answer alone, also as a GGUF file", async () => {
    const directory = await writeModel();
    const { output } = await exportModel({
      model: directory,
      format: "gguf",
      output: join(createTestDirectory(), "gguf"),
    });
    for (const model of [directory, join(output, "model.gguf")]) {
      const { drafts } = await write({ model, prompt: "a", n: 1, mode: "plain", local });
      expect(drafts).toEqual([{ index: 0, plan: {}, reasoning: "secret", answer: ANSWER, cut: false }]);
    }
  });

  test("is evaluated on the answer alone", async () => {
    const output = createTestDirectory();
    const settings = { benchmark: "custom", prompts: writePrompts(), embedder: false, samples: 2, local } as const;
    await evaluate({ model: await writeModel(), output, ...settings });
    const samples = readFileSync(join(output, "eval/custom/samples.jsonl"), "utf8");
    expect(samples).toMatch(/Rain (falls|stops)/);
    expect(samples).not.toMatch(/secret|think/);
  });

  test("judges and teaches with the answer alone, and has none if it is cut off while thinking", async () => {
    const model = await writeModel();
    await using registry = new ModelRegistry({ local });
    const chat = await registry.openChat(model);
    const request = {
      messages: [{ role: "user", content: "a" }],
      temperature: 1,
      accept: ({ text }) => text,
    } as const;
    expect(await chat.ask({ ...request, maxTokens: 9 })).toEqual({ value: ANSWER });
    expect(await chat.ask({ ...request, maxTokens: 1 })).toEqual({ value: "" });
    const { writer } = await registry.openGenerator(model);
    const [draft] = await writer.sample({ instruction: "a" }, 1, { temperature: 1, seed: 0, maxTokens: 1 });
    expect(draft).toMatchObject({ answer: "", problem: "cut off before </think>" });
  });

  test("is filtered and rewarded on the answer alone", async () => {
    const answers: string[] = [];
    function quality({ prompt, answer }) {
      answers.push(answer);
      return prompt.instruction.charCodeAt(0);
    }
    const prompts = writePrompts();
    const common = { model: await writeModel(), device: "cpu", format: { layout: "answer" } };
    await filterData({
      config: { ...common, output: createTestDirectory(), data: { filter: { prompts, samples: 2 } } },
      quality,
    });
    expect(answers).toEqual(Array(8).fill(ANSWER));

    const rl = { method: "grpo", prompts, steps: 1, promptsPerStep: 1, groupSize: 2, reward: { calibrate: false } };
    const { output } = await run({ config: { ...common, output: createTestDirectory(), rl }, quality });
    expect(answers.slice(8)).toEqual([ANSWER, ANSWER]);
    const [{ samples }] = readJsonLines(join(output, "rl/rollouts/step-000001.jsonl"));
    expect(samples).toMatchObject(Array(2).fill({ reasoning: "secret", answer: ANSWER }));
  });
});

describe("a server whose template opens the block", () => {
  const PROMPT = "[a]<think>\n";

  test("has the block closed before it writes, although its reply shows no opening tag", async () => {
    const server = await setUpMockServer(
      ({ path, body }) => {
        if (path === "/apply-template") return { json: { prompt: PROMPT } };
        const content = body.prompt.endsWith("</think>\n\n") ? "Rain falls" : "Okay, the user";
        return { events: [{ content, stop_type: "limit", tokens_evaluated: 1, tokens_predicted: 3 }] };
      },
      { ownedBy: "llamacpp" },
    );
    const { drafts } = await write({ model: server.url, prompt: "a", n: 1, mode: "plain" });
    expect(drafts[0].answer).toBe("Rain falls");
  });

  const request = { messages: [], maxTokens: 9, temperature: 1, accept: ({ text }) => text };

  test.each([
    [PROMPT, ""],
    ["[a]", "Okay, the user"],
  ])("with the rendered prompt %j, a truncated chat reply without tags has the answer %j", async (prompt, value) => {
    const server = await setUpMockServer(
      ({ path }) => {
        if (path === "/tokenize") return { json: { tokens: [1] } };
        return path === "/detokenize" ? { json: { prompt } } : { events: createChatEvents("Okay, the user", "length") };
      },
      { ownedBy: "vllm" },
    );
    const chat = await openChatServer(server.settings());
    expect(await chat.ask(request)).toEqual({ value });
    await chat.close();
  });

  test("on an unknown server, a complete reply shows that a later truncated one is reasoning", async () => {
    const server = await setUpMockServer(({ index }) =>
      index === 0 ? "Hm.</think>Rain falls" : { events: createChatEvents("Okay, the user", "length") },
    );
    const chat = await openChatServer(server.settings());
    expect(await chat.ask({ ...request, seed: 1 })).toEqual({ value: "Rain falls" });
    expect(await chat.ask({ ...request, seed: 2 })).toEqual({ value: "" });
    await chat.close();
  });
});
