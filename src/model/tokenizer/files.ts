import { join } from "node:path";
import { z } from "zod";
import { FormatError } from "../../util/errors.ts";
import { readJson, readOptionalJson, readOptionalUtf8 } from "../../util/files.ts";
import { READER_VERSION, type ReaderVersion } from "../config/reader-version.ts";
import { mergeConfigTokens } from "./config-tokens.ts";
import { definitionSchema, type TokenizerDefinition } from "./definition.ts";

const namedTokenSchema = z
  .union([z.string(), z.object({ content: z.string() }).transform((token) => token.content)])
  .nullish();
const namedTokensSchema = z.object({
  bos_token: namedTokenSchema,
  eos_token: namedTokenSchema,
  pad_token: namedTokenSchema,
  unk_token: namedTokenSchema,
});

const settingsSchema = namedTokensSchema.extend({
  chat_template: z.union([z.string(), z.array(z.object({ name: z.string(), template: z.string() }))]).nullish(),
});

export interface TokenizerSettings {
  /** `bos_token`, `eos_token` and so on, as templates know them; those that the model lacks are absent. */
  namedTokens: Partial<Record<keyof typeof namedTokensSchema.shape, string>>;
  /** chat_template.jinja, or else the default template in tokenizer_config.json. */
  chatTemplate?: string;
  templateFile?: string;
}

export interface TokenizerFiles extends TokenizerSettings {
  /** tokenizer.json, unchecked apart from the fields that are read here, with the tokens that other files add. */
  definition: TokenizerDefinition;
  /** The token, if any, that the reference tokenizer puts before every text. */
  leadingToken?: string;
}

/** Reads tokenizer.json, which is large, and the settings. */
export async function readTokenizerFiles(
  directory: string,
  readerVersion: ReaderVersion = READER_VERSION,
): Promise<TokenizerFiles> {
  const file = join(directory, "tokenizer.json");
  const definition = await readJson(file, definitionSchema);
  checkIds(definition, file);
  const processors = definition.post_processor?.processors ?? [definition.post_processor];
  const leadingToken = processors.map((processor) => processor?.single?.[0]?.SpecialToken?.id).find(Boolean);
  const files = { definition, leadingToken, ...(await readTokenizerSettings(directory)) };
  if (readerVersion > 1) definition.added_tokens = await mergeConfigTokens(directory, definition, files.namedTokens);
  return files;
}

/** Arrays are sized by the highest id, so it is bounded. Some tokenizers have gaps, but never more gaps than tokens. */
function checkIds({ model: { vocab }, added_tokens: addedTokens }: TokenizerDefinition, file: string): void {
  const ids = (Array.isArray(vocab) ? [...vocab.keys()] : Object.values(vocab)).concat(addedTokens.map(({ id }) => id));
  const invalidId = ids.find((id) => !(Number.isInteger(id) && id >= 0 && id < 2 * ids.length));
  if (invalidId !== undefined) {
    throw new FormatError(`${file}: it has ${ids.length} tokens, so ${JSON.stringify(invalidId)} cannot be an id`);
  }
}

/** Reads the small, optional files that describe tokenizer.json. */
export async function readTokenizerSettings(directory: string): Promise<TokenizerSettings> {
  const settingsFile = join(directory, "tokenizer_config.json");
  const jinjaFile = join(directory, "chat_template.jinja");
  const { chat_template: template, ...configTokens } = (await readOptionalJson(settingsFile, settingsSchema)) ?? {};
  const legacyTokens = await readOptionalJson(join(directory, "special_tokens_map.json"), namedTokensSchema);
  const jinjaTemplate = await readOptionalUtf8(jinjaFile);
  const configTemplate = Array.isArray(template)
    ? (template.find(({ name }) => name === "default") ?? template[0])?.template
    : template;
  return {
    namedTokens: Object.fromEntries(Object.entries({ ...legacyTokens, ...configTokens }).filter(([, token]) => token)),
    chatTemplate: jinjaTemplate || configTemplate || undefined,
    templateFile: jinjaTemplate ? jinjaFile : settingsFile,
  };
}
