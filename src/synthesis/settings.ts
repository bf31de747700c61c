// The config's `data` section. docs/data.md describes it.
import { z } from "zod";
import { dedupeSchema } from "../data/dedupe/dedupe.ts";
import { type DataSourceInput, dataSourceSchema, sourceSchema } from "../data/records/source.ts";
import { modelSchema } from "../scoring/settings.ts";

const countSchema = z.int().positive();

/** A placeholder in a teacher's prompt, such as {answer}. */
export const PLACEHOLDER = /\{([a-z]+)\}/g;

/** Accepts one template for all rows, or one per language. */
function createTemplateSchema(required: string[], optional: string[]) {
  const placeholders = [...required, ...optional];
  const textSchema = z.string().superRefine((template, context) => {
    const usedNames = [...template.matchAll(PLACEHOLDER)].map(([, name]) => name);
    const unknownName = usedNames.find((name) => !placeholders.includes(name));
    const missingName = required.find((name) => !usedNames.includes(name));
    if (unknownName) context.addIssue(`{${unknownName}} is not one of its slots: ${placeholders.join(", ")}`);
    else if (missingName) context.addIssue(`the prompt's text must have the slot {${missingName}}`);
  });
  return z.union([textSchema, z.strictObject({ en: textSchema.optional(), zh: textSchema.optional() })]).optional();
}

const mixedSourceSchema = z.preprocess(
  (source: DataSourceInput | (Exclude<DataSourceInput, string> & { sample?: number })) =>
    typeof source === "string" ? { path: source } : source,
  sourceSchema.extend({ sample: countSchema.optional() }),
);

function createListSchema<Item extends z.ZodType>(item: Item) {
  return z.preprocess((value: z.input<Item> | z.input<Item>[]) => [value].flat(), z.array(item).min(1));
}

export const filterSchema = z.strictObject({
  /** Default: those of the cold-start data. */
  prompts: dataSourceSchema.optional(),
  samples: countSchema.max(1024).default(4),
  temperature: z.number().min(0).default(1),
});

export const dataSchema = z.strictObject({
  sources: createListSchema(mixedSourceSchema).optional(),
  dedupe: dedupeSchema.prefault({}),
  /** Evaluation sets. */
  exclude: createListSchema(dataSourceSchema).optional(),
  teacher: modelSchema.optional(),
  templates: z
    .strictObject({
      reasoning: createTemplateSchema(["instruction"], ["answer"]),
      plan: createTemplateSchema(["instruction"], ["answer", "aspects"]),
      revision: createTemplateSchema(["plan", "reasoning"], ["instruction", "answer"]),
    })
    .default({}),
  temperature: z.number().min(0).default(0.7),
  maxTokens: countSchema.default(2048),
  attempts: countSchema.max(10).default(3),
  /** The cache file for the teacher's responses. Relative to the working directory, so that runs can share it. */
  cache: z.string().min(1).optional(),
  filter: filterSchema.optional(),
});

export type DataSettings = z.output<typeof dataSchema>;
export type MixedSource = z.output<typeof mixedSourceSchema>;
