// A real model directory whose next token depends on the last token alone, so that a test can script its replies.
import { join } from "node:path";
import { loadTokenizer } from "../src/model/tokenizer/tokenizer.ts";
import { createTestDirectory, editJson } from "./model/scratch.ts";
import { writeTinyModel } from "./tiny-model.ts";

/** ChatML whose generation prompt ends in `suffix`, a Jinja expression. */
export function createChatTemplate(suffix = "''") {
  return (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}\n" +
    `{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' + ${suffix} }}{% endif %}\n`
  );
}

/** `transitions` maps a token's text to the equally likely next tokens. Any other token is followed by the end of turn. */
export async function writeScriptedModel(transitions: Record<string, string[]>, chatTemplate = createChatTemplate()) {
  const texts = Object.entries(transitions).flat(2);
  const words = [...new Set(texts.flatMap((text) => text.match(/^ ?([a-z]+)$/i)?.[1] ?? []))];
  const options = {
    directory: createTestDirectory(),
    style: "qwen3",
    words,
    config: { tie_word_embeddings: false },
  } as const;
  const tokenizer = await loadTokenizer(await writeTinyModel(options));
  const getId = (text: string) => tokenizer.controls.get(text)?.id ?? tokenizer.encode(text)[0];
  // Each state is one dimension of the hidden state, which the zeroed layers pass through.
  const states = [["", ["<|im_end|>"]], ...Object.entries(transitions)] as const;
  const stateIndices = new Map(Object.keys(transitions).map((text, index) => [getId(text), index + 1]));
  const directory = await writeTinyModel({
    ...options,
    edit(name, data, [rowCount, width]) {
      data.fill(name.includes("norm") ? 1 : 0);
      if (name.includes("embed_tokens")) {
        for (let id = 0; id < rowCount; id++) data[id * width + (stateIndices.get(id) ?? 0)] = 1;
      } else if (name.includes("lm_head")) {
        for (const [index, [, next]] of states.entries())
          for (const text of next) data[getId(text) * width + index] = 4;
      }
    },
  });
  editJson(join(directory, "tokenizer_config.json"), (settings) => {
    settings.chat_template = chatTemplate;
  });
  return directory;
}
