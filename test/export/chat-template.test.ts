// An exported template must render the prompt that training saw.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { gguf } from "@huggingface/gguf";
import { Template } from "@huggingface/jinja";
import { describe, expect, test } from "vitest";
import { exportModel, write } from "../../src/index.ts";
import { LAYOUTS } from "../../src/method/format.ts";
import { createTestDirectory, editJson } from "../model/scratch.ts";
import { createChatTemplate } from "../scripted-model.ts";
import { createOutputPath, local, runModel, writeTinyBase, writeTinyCheckpoint } from "./helpers.ts";

const user = { role: "user", content: "first" };
const CHATS = [
  [user],
  [
    { role: "system", content: "rules" },
    user,
    { role: "assistant", content: "reply" },
    { role: "user", content: "more" },
  ],
];

/** Each suffix of the generation prompt, and what training sees of it. */
const SUFFIXES = [
  ["'<think>\\n'", ""],
  ["'<' + 'think>'", ""],
  ["'<think>\\n\\n</think>\\n\\n'", "<think>\n\n</think>\n\n"],
  ["('<think>\\n' if enable_thinking else '<think></think>')", "<think></think>"],
  ["(bos_token or '') + eos_token", "<|endoftext|>"],
];

async function writeBase(suffix: string) {
  const base = await writeTinyBase({ directory: createTestDirectory(), style: "qwen3" });
  editJson(join(base, "tokenizer_config.json"), (settings) => {
    Object.assign(settings, { chat_template: createChatTemplate(suffix), eos_token: "<|endoftext|>" });
  });
  return base;
}

const renderTurns = (messages) =>
  messages.map(({ role, content }) => `<|im_start|>${role}\n${content}<|im_end|>\n`).join("");

/** Evaluates the subset of Go's template language that a Modelfile uses. */
function renderModelfile(modelfile: string, messages) {
  const source = modelfile
    .match(/TEMPLATE """(.*)"""/s)[1]
    .replace(/\{\{ (?!")(.*?) \}\}/g, (_, action) => {
      const role = action.match(/^(else )?if eq \.Role (".*")$/);
      if (role) return `{% ${role[1] ? "elif" : "if"} m.role == ${role[2]} %}`;
      const actions = {
        "if .System": "{% if system %}",
        ".System": "{{ system }}",
        else: "{% else %}",
        "range .Messages": "{% for m in messages %}",
        ".Content": "{{ m.content }}",
        end: "{% endif %}",
      };
      return actions[action];
    })
    .replace("{% endif %}{% endif %}", "{% endif %}{% endfor %}");
  return new Template(source).render({ messages, system: messages.find(({ role }) => role === "system")?.content });
}

describe.each(SUFFIXES)("a base whose generation prompt ends in %s", (suffix, trainedSuffix) => {
  test.each(LAYOUTS)("exports the training prompt of the layout %s", async (layout) => {
    const model = await writeTinyCheckpoint(await writeBase(suffix), { steps: 0 });
    if (layout !== "plan+reasoning") {
      // The template does not depend on the weights, so the metadata alone gives the layout.
      editJson(join(model, "checkpoint.json"), (card) => {
        card.inherited = {
          tokens: card.format.aspects.flatMap(({ tag }) => [`<${tag}>`, `</${tag}>`]),
          namedTokens: {},
        };
        card.format.layout = layout;
      });
    }
    const { renderer } = await runModel(model);
    const templates: string[] = [];
    for (const format of ["peft", "merged"] as const) {
      const { output } = await exportModel({ model, format, output: await createOutputPath() });
      templates.push(readFileSync(join(output, "chat_template.jinja"), "utf8"));
      templates.push(JSON.parse(readFileSync(join(output, "tokenizer_config.json"), "utf8")).chat_template);
    }
    const { output } = await exportModel({ model, format: "gguf", output: await createOutputPath() });
    const { metadata } = await gguf(join(output, "model.gguf"), { allowLocalFile: true });
    templates.push(metadata["tokenizer.chat_template"]);

    // The variables that llama.cpp passes for this GGUF.
    const variables = { bos_token: "<|endoftext|>", eos_token: "<|im_end|>", enable_thinking: true };
    for (const messages of CHATS) {
      const expected = `${renderTurns(messages)}<|im_start|>assistant\n${trainedSuffix}`;
      expect(renderer.tokenizer.decode(renderer.encodeMessages(messages))).toBe(expected);
      for (const source of templates) {
        const template = new Template(source);
        expect(template.render({ ...variables, messages, add_generation_prompt: true })).toBe(expected);
        expect(template.render({ ...variables, messages })).toBe(renderTurns(messages));
      }
      expect(renderModelfile(readFileSync(join(output, "Modelfile"), "utf8"), messages)).toBe(expected);
    }
  });
});

test.each(SUFFIXES.slice(0, 4))(
  "dpwriter gives a GGUF export the training prompt for the suffix %s",
  async (suffix) => {
    const model = await writeTinyCheckpoint(await writeBase(suffix), { steps: 0 });
    const { output } = await exportModel({ model, format: "gguf", output: await createOutputPath() });
    const request = { prompt: "rain", n: 1, mode: "plain", maxTokens: 1, trained: true, local } as const;
    const [expected, actual] = [
      await write({ ...request, model }),
      await write({ ...request, model: join(output, "model.gguf") }),
    ];
    expect(actual.usage.promptTokens).toBe(expected.usage.promptTokens);
  },
);

test("a model that dpwriter did not train keeps its think prefill", async () => {
  const { output } = await exportModel({
    model: await writeBase("'<think>\\n'"),
    format: "merged",
    output: await createOutputPath(),
  });
  expect(readFileSync(join(output, "chat_template.jinja"), "utf8")).toBe(createChatTemplate("'<think>\\n'"));
});
