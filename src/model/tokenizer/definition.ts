// The fields of tokenizer.json that dpwriter reads.
import { z } from "zod";

const addedTokenSchema = z.looseObject({
  id: z.int().nonnegative(),
  content: z.string().min(1),
  special: z.boolean().default(false),
  /** Whether the token consumes the whitespace before it, and after it. */
  lstrip: z.boolean().default(false),
  rstrip: z.boolean().default(false),
});

export type AddedToken = z.infer<typeof addedTokenSchema>;

const namedIdSchema = z.tuple([z.string(), z.int()]);

/** The special tokens that are added around every text. */
const processorSchema = z.looseObject({
  /** TemplateProcessing. */
  single: z.array(z.looseObject({ SpecialToken: z.looseObject({ id: z.string() }).optional() })).optional(),
  special_tokens: z.record(z.string(), z.looseObject({ ids: z.array(z.int()) })).optional(),
  /** BertProcessing. */
  cls: namedIdSchema.optional(),
  sep: namedIdSchema.optional(),
});
export const postProcessorSchema = processorSchema.extend({ processors: z.array(processorSchema).optional() });

/** Not validated entry by entry, because it is too large to copy. */
const vocabSchema = z.custom<Record<string, number> | [string, number][]>(
  (vocab) => typeof vocab === "object" && vocab !== null,
  "expected the tokens with their ids",
);

export const definitionSchema = z.looseObject({
  model: z.looseObject({ vocab: vocabSchema, merges: z.custom(Array.isArray, "expected a list").optional() }),
  added_tokens: z.array(addedTokenSchema).default([]),
  post_processor: postProcessorSchema.nullable().default(null),
});

export type TokenizerDefinition = z.infer<typeof definitionSchema>;
