// The tokenizer as other tools need it: with the tags, the chat template and the stop tokens.
import { join } from "node:path";
import { z } from "zod";
import { listTags } from "../method/format.ts";
import { readTokenizerFiles, type TokenizerFiles } from "../model/tokenizer/files.ts";
import { readOptionalJson } from "../util/files.ts";
import { buildChatTemplate } from "./chat-template.ts";
import { type Files, formatJson } from "./output-directory.ts";
import type { ExportSource } from "./source.ts";

/** The paper's settings for evaluation. A base model's own, such as a repetition penalty, are not passed on. */
export const SAMPLING = { temperature: 0.7, topP: 0.8 };

/** Tags are exported as non-special tokens, because tools omit special tokens from decoded text. */
export async function buildExportTokenizer(source: ExportSource): Promise<TokenizerFiles & { chatTemplate: string }> {
  const { located, renderer, settings } = source;
  const { tokenizer, chat } = renderer;
  const files = await readTokenizerFiles(located.directory, tokenizer.readerVersion);
  const tags = listTags(settings.format);
  const defaultFlags = { single_word: false, lstrip: false, rstrip: false, normalized: false };
  const appendedTokens = [...tokenizer.controls]
    .filter(([, { id }]) => id >= tokenizer.baseSize)
    .map(([content, { id }]) => ({ id, content, ...defaultFlags, special: true }))
    .sort((a, b) => a.id - b.id);
  const added_tokens = [...files.definition.added_tokens, ...appendedTokens].map((token) =>
    tags.includes(token.content) ? { ...token, special: false } : token,
  );
  const namedTokens = { ...files.namedTokens, ...settings.inherited?.namedTokens };
  return {
    definition: { ...files.definition, added_tokens },
    leadingToken: files.leadingToken,
    // Many tools stop at this token only.
    namedTokens: { ...namedTokens, eos_token: tokenizer.decode([chat.endOfTurn]) },
    chatTemplate: buildChatTemplate(source, namedTokens),
  };
}

export async function buildTokenizerFiles(source: ExportSource): Promise<Files> {
  const { tokenizer, chat } = source.renderer;
  const { definition, namedTokens, chatTemplate } = await buildExportTokenizer(source);
  const settings = await readOptionalJson(join(source.located.directory, "tokenizer_config.json"), z.looseObject({}));
  const getTokenId = (token?: string): number | undefined => (token ? tokenizer.idOf(token) : undefined);
  return {
    "tokenizer.json": JSON.stringify(definition),
    // Old readers take the added tokens and the template from here, and new ones from files of their own.
    "tokenizer_config.json": formatJson({
      tokenizer_class: "PreTrainedTokenizerFast",
      ...settings,
      auto_map: undefined,
      ...namedTokens,
      added_tokens_decoder: Object.fromEntries(definition.added_tokens.map(({ id, ...token }) => [id, token])),
      clean_up_tokenization_spaces: false,
      chat_template: chatTemplate,
    }),
    "chat_template.jinja": chatTemplate,
    "generation_config.json": formatJson({
      bos_token_id: getTokenId(namedTokens.bos_token),
      eos_token_id: chat.stops,
      pad_token_id: getTokenId(namedTokens.pad_token) ?? chat.endOfTurn,
      do_sample: true,
      temperature: SAMPLING.temperature,
      top_p: SAMPLING.topP,
      top_k: 0,
    }),
  };
}
