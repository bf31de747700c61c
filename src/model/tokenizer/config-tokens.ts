// Tokens that transformers adds to tokenizer.json from the files beside it.
import { join } from "node:path";
import { z } from "zod";
import { readOptionalJson } from "../../util/files.ts";
import { rejectCustomCode } from "../config/model-config.ts";
import type { AddedToken, TokenizerDefinition } from "./definition.ts";

const tokenSchema = z.object({
  content: z.string(),
  single_word: z.boolean().default(false),
  lstrip: z.boolean().default(false),
  rstrip: z.boolean().default(false),
  normalized: z.boolean().optional(),
  special: z.boolean().default(false),
});

type ConfigToken = z.output<typeof tokenSchema>;

const tokenTextSchema = z.union([z.string(), tokenSchema.transform(({ content }) => content)]);
const tokenListSchema = z
  .union([z.array(tokenTextSchema), z.record(z.string(), tokenTextSchema).transform(Object.values<string>)])
  .nullish();

const settingsSchema = z.object({
  auto_map: z.unknown().optional(),
  added_tokens_decoder: z.record(z.string().regex(/^\d+$/), tokenSchema).nullish(),
  additional_special_tokens: tokenListSchema,
  extra_special_tokens: tokenListSchema,
});

/**
 * Returns tokenizer.json's added tokens, with the additions and flags that transformers applies. As there, a new token
 * takes the next free id, whichever id it is listed under. A token that has no embedding row is omitted.
 */
export async function mergeConfigTokens(
  directory: string,
  definition: TokenizerDefinition,
  namedTokens: Partial<Record<string, string>>,
): Promise<AddedToken[]> {
  const settingsPath = join(directory, "tokenizer_config.json");
  const settings = (await readOptionalJson(settingsPath, settingsSchema)) ?? {};
  rejectCustomCode(settings.auto_map, settingsPath);
  const config = await readOptionalJson(join(directory, "config.json"), z.object({ vocab_size: z.int().optional() }));
  const rowCount = config?.vocab_size ?? Infinity;

  const { vocab } = definition.model;
  const getVocabularyId = (content: string): number | undefined => {
    if (!Array.isArray(vocab)) return Object.hasOwn(vocab, content) ? vocab[content] : undefined;
    const index = vocab.findIndex((entry) => entry?.[0] === content);
    return index < 0 ? undefined : index;
  };
  const tokens = new Map(definition.added_tokens.map((token) => [token.content, token]));
  const vocabularyIds = Array.isArray(vocab) ? [vocab.length - 1] : Object.values(vocab);
  let nextId = [...vocabularyIds, ...tokens.values().map(({ id }) => id)].reduce((a, b) => Math.max(a, b), -1) + 1;
  function addToken(token: ConfigToken): void {
    if (token.content === "") return;
    const existingId = tokens.get(token.content)?.id ?? getVocabularyId(token.content);
    if (existingId === undefined && nextId >= rowCount) return;
    tokens.set(token.content, { id: existingId ?? nextId++, ...token, normalized: token.normalized ?? !token.special });
  }

  const specialTexts = [
    ...[namedTokens.bos_token, namedTokens.eos_token, namedTokens.unk_token, namedTokens.pad_token],
    ...(settings.additional_special_tokens ?? []),
    ...(settings.extra_special_tokens ?? []),
  ].filter((text) => text !== undefined);
  // Object.values returns integer keys in ascending order.
  if (settings.added_tokens_decoder) Object.values(settings.added_tokens_decoder).forEach(addToken);
  else {
    for (const content of await readLegacyTokens(directory)) {
      if (!tokens.has(content)) addToken(tokenSchema.parse({ content, special: specialTexts.includes(content) }));
    }
  }
  for (const content of specialTexts) if (!tokens.has(content)) addToken(tokenSchema.parse({ content, special: true }));
  return [...tokens.values()].sort((a, b) => a.id - b.id);
}

/** The tokens of added_tokens.json, by ascending id. */
async function readLegacyTokens(directory: string): Promise<string[]> {
  const ids = (await readOptionalJson(join(directory, "added_tokens.json"), z.record(z.string(), z.int()))) ?? {};
  return Object.keys(ids).sort((a, b) => ids[a] - ids[b]);
}
