// The expected values in model-files.json are those of transformers and PEFT: see fixtures/make_model_files.py.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { embed, exportModel, score, write } from "../../src/index.ts";
import { loadChat } from "../../src/model/chat/chat.ts";
import { readEncoderConfig } from "../../src/model/config/encoder-config.ts";
import { listTargetModules } from "../../src/model/peft/targets.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { expectError } from "../expect-error.ts";
import { createModelVariant } from "../scoring/helpers.ts";
import { writeTinyModel } from "../tiny-model.ts";
import { createTestDirectory, editJson } from "./scratch.ts";

const REFERENCE = JSON.parse(readFileSync(join(import.meta.dirname, "../fixtures/model-files.json"), "utf8"));
const local = { device: "cpu", threads: 1, precision: "f32" } as const;

describe("tokens outside tokenizer.json", () => {
  test.each(REFERENCE.tokenizers)("$name", async ({ files, size, ids }) => {
    const directory = createTestDirectory({ ...files, "tokenizer.json": REFERENCE.definition });
    const tokenizer = await loadTokenizer(directory);
    expect(tokenizer.size).toBe(size);
    // Only a template's text is encoded with control tokens.
    const inherited = { tokens: [], namedTokens: {}, chatTemplate: REFERENCE.text };
    const chat = await loadChat(directory, tokenizer, { date: "2025-01-01", inherited });
    expect(chat.prompt([])).toEqual(ids);
  });

  const files = { ...REFERENCE.tokenizers[0].files, "tokenizer.json": REFERENCE.definition };

  test.each([
    [2, [33, 35]],
    [1, [32, 33]],
  ] as const)("under reader version %d, <think> and <goal> have the ids %j", async (readerVersion, expected) => {
    const tags = ["<think>", "<goal>"];
    expect(tags.map((await loadTokenizer(createTestDirectory(files), tags, readerVersion)).idOf)).toEqual(expected);
  });

  test("a token without an embedding row is omitted", async () => {
    const tokenizer = await loadTokenizer(createTestDirectory({ ...files, "config.json": { vocab_size: 33 } }));
    expect([tokenizer.size, tokenizer.idOf("<tool>"), tokenizer.idOf("<think>")]).toEqual([33, 32, undefined]);
  });
});

test.each(REFERENCE.targets)("PEFT's target modules for $settings", ({ settings, modules }) => {
  expect(listTargetModules(settings, 3)).toEqual(modules);
});

test.each(REFERENCE.scorePositions)(
  "a reward model with pad_token_id $padTokenId scores $ids at index $index",
  async ({ ids, padTokenId, index }) => {
    const config = { architectures: ["LlamaForSequenceClassification"], num_labels: 1, pad_token_id: padTokenId };
    const directory = await writeTinyModel({ config });
    // A byte's id is its value, so this template renders `ids`.
    editJson(join(directory, "tokenizer_config.json"), (settings) => {
      settings.chat_template = `{{ "${String.fromCharCode(...ids)}" }}`;
    });
    await using registry = new ModelRegistry({ local });
    const model = await (await registry.getLocalEngine()).openFrozen(
      { directory, tokenizer: await loadTokenizer(directory) },
      "score",
    );
    const [[expected]] = await model.computeLastHiddenStates([ids.slice(0, index + 1)]);
    await model.close();
    const items = [{ prompt: { instruction: "a" }, answer: "b" }];
    expect(await score({ items, quality: { type: "model", model: directory }, local })).toEqual([
      expect.closeTo(expected, 5),
    ]);
  },
);

describe("custom code", () => {
  const request = { prompt: "a", n: 1, mode: "plain", maxTokens: 1, local } as const;

  test.each(["AutoConfig", "AutoModel", "AutoModelForCausalLM"])("for %s is rejected", async (autoClass) => {
    const model = await writeTinyModel();
    editJson(join(model, "config.json"), (config) => Object.assign(config, { auto_map: { [autoClass]: "my.Class" } }));
    const message = `config.json: auto_map sets ${autoClass} to the custom code "my.Class"`;
    await expectError(write({ model, ...request }), "ERR_UNSUPPORTED", message);
    await expectError(
      exportModel({ model, format: "merged", output: join(createTestDirectory(), "export") }),
      "ERR_UNSUPPORTED",
      message,
    );
  });

  test("for the tokenizer is rejected", async () => {
    const model = await writeTinyModel();
    editJson(join(model, "tokenizer_config.json"), (settings) => {
      settings.auto_map = { AutoTokenizer: ["my.Slow", "my.Fast"] };
    });
    await expectError(
      write({ model, ...request }),
      "ERR_UNSUPPORTED",
      "tokenizer_config.json: auto_map sets AutoTokenizer",
    );
  });

  test("for an encoder or an embedder is rejected", async () => {
    const files = { "config.json": { auto_map: { AutoModel: "my.Class" } } };
    await expectError(
      readEncoderConfig(await createModelVariant("deberta", files), "deberta"),
      "ERR_UNSUPPORTED",
      "auto_map sets AutoModel",
    );
    for (const name of ["bert", "qwen3"]) {
      await expectError(
        embed({ texts: ["a"], embedder: await createModelVariant(name, files), local }),
        "ERR_UNSUPPORTED",
        "auto_map sets AutoModel",
      );
    }
  });

  test("an empty auto_map is accepted", async () => {
    const model = await writeTinyModel({ config: { auto_map: {} } });
    expect((await write({ model, ...request })).drafts).toHaveLength(1);
  });
});
