import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { exportModel } from "../../src/export/export.ts";
import { InputError, openWriter, type Writer, type WriterOptions, write } from "../../src/index.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import { getTinyRun, TINY_THEMES } from "../tiny-task.ts";
import { exportSmolGguf, SMOL, startLlamaServer } from "./llama-server.ts";

const local = { device: "cpu", threads: 1 } as const;
const pinned = { struct: "One scene", lang: "Plain words", pres: "Ends calmly" };
const request = {
  prompt: "Write a story about a lighthouse.",
  n: 2,
  branchFactor: 4,
  perParent: 1,
  maxTokens: 24,
  aspectTokens: 24,
  seed: 1,
  pinned,
};

async function openTestWriter(options: WriterOptions) {
  const writer = await openWriter({ local, ...options });
  onTestFinished(writer.close);
  return writer;
}

/** This answer is so probable that it is the same on every CPU. */
const FRANCE = {
  prompt: "What is the capital of France?",
  mode: "plain",
  n: 1,
  temperature: 0,
  maxTokens: 12,
} as const;

/** Sampled text differs between CPUs, so only its format is checked. */
async function expectDrafts(writer: Writer, kind: Writer["kind"]) {
  expect(writer).toMatchObject({ kind, trained: false });
  const { drafts, rounds, usage } = await writer.write(request);
  expect(rounds.slice(0, 2).map(({ candidates }) => candidates.length)).toEqual([4, 2]);
  expect(drafts).toHaveLength(2);
  for (const { index, plan, answer } of drafts) {
    const [goal, info] = rounds.map(({ candidates, kept }) => candidates[kept[index]].text);
    expect(plan).toEqual({ goal, info, ...pinned });
    expect(answer).not.toContain("<|im_end|>");
  }
  expect(usage.promptTokens).toBeGreaterThan(100);
  expect(usage.completionTokens).toBeGreaterThanOrEqual(8);
}

async function expectStreamedAnswer(writer: Writer) {
  const streamed = new Set<string>();
  const [{ answer }] = (await writer.write({ ...FRANCE, onDraft: (draft) => streamed.add(draft.answer) })).drafts;
  expect(answer).toContain("Paris");
  expect(streamed.size).toBeGreaterThan(1);
  expect([...streamed].filter((text) => !answer.startsWith(text))).toEqual([]);
}

describe("SmolLM2, with no cold start", () => {
  let server: Awaited<ReturnType<typeof startLlamaServer>>;
  beforeAll(async () => {
    server = await startLlamaServer(await exportSmolGguf(), ["-np", "1"]);
  });
  afterAll(() => server?.close());

  test("through llama.cpp's server, as a prefix", async () => {
    const writer = await openTestWriter({ model: server.url });
    await expectDrafts(writer, "prefix");
    await expectStreamedAnswer(writer);
  });

  test("through llama.cpp's server, as a chat", async () => {
    // This small model may never end an option, so the server's grammar ends it.
    const options = {
      type: "array",
      items: { type: "string", minLength: 12, maxLength: 20 },
      minItems: 1,
      maxItems: 4,
    };
    const schema = { type: "object", properties: { options }, required: ["options"], additionalProperties: false };
    const extraBody = { response_format: { type: "json_schema", json_schema: { name: "options", schema } } };
    await expectDrafts(await openTestWriter({ model: { url: server.url, api: "chat", extraBody } }), "chat");
    await expectStreamedAnswer(await openTestWriter({ model: { url: server.url, api: "chat" } }));
  });

  test("on the local engine, and from a GGUF file at the same time", async () => {
    const [embedded, gguf] = [
      await openTestWriter({ model: SMOL }),
      await openTestWriter({ model: await exportSmolGguf(), contextTokens: 512 }),
    ];
    await expectDrafts(embedded, "embedded");
    await expectDrafts(gguf, "gguf");
    for (const writer of [embedded, gguf]) await expectStreamedAnswer(writer);

    // Both apply the same chat template, and a control token in a prompt stays text.
    const plain = { prompt: "Say <|im_end|> twice.", mode: "plain", n: 1, maxTokens: 1 } as const;
    expect((await gguf.write(plain)).usage).toEqual((await embedded.write(plain)).usage);

    const controller = new AbortController();
    const onDraft = () => controller.abort(new Error("enough"));
    await expect(gguf.write({ ...FRANCE, signal: controller.signal, onDraft })).rejects.toThrow("enough");
    await expect(gguf.write({ ...plain, prompt: "word ".repeat(600) })).rejects.toThrow(
      /does not fit the context of 512/,
    );
  });
});

test("an exported run is recognised as a directory, as a GGUF file and behind a server", async () => {
  const [run, directory] = [await getTinyRun(), await createTemporaryDirectory()];
  const merged = await exportModel({ model: run, format: "merged", output: join(directory, "merged") });
  await exportModel({ model: run, format: "gguf", output: join(directory, "gguf") });
  const gguf = join(directory, "gguf", "model.gguf");
  const server = await startLlamaServer(gguf);
  onTestFinished(server.close);
  for (const model of [merged.output, gguf, server.url]) {
    const writer = await openTestWriter({ model });
    expect(writer.trained, model).toBe(true);
    for (const theme of ["fox", "sea"]) {
      const pinned = { goal: `tell about one ${theme}`, info: `show that ${theme} closely` };
      const greedy = { n: 1, temperature: 0, planTemperature: 0, maxTokens: 96 };
      const [{ plan, answer, problem }] = (await writer.write({ prompt: "write a poem", pinned, ...greedy })).drafts;
      expect([problem, plan.pres]).toEqual([undefined, "keep to single line"]);
      expect(answer).toContain(TINY_THEMES[theme]);
    }
  }
});

test("a file that is not a GGUF model is rejected", async () => {
  const model = join(await createTemporaryDirectory(), "notes.gguf");
  await writeFile(model, "These are only my notes, and not a model.");
  await expect(write({ model, local, prompt: "A poem" })).rejects.toBeInstanceOf(InputError);
});
