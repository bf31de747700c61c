import { z } from "zod";

export const FILE_FORMATS = ["jsonl", "json", "csv", "tsv", "xlsx", "parquet", "txt", "wp_source"] as const;
export type FileFormat = (typeof FILE_FORMATS)[number];

const nameSchema = z.string().min(1);
/** `null` ignores a part that would otherwise be detected. */
const columnSchema = nameSchema.nullable().optional();

/** Maps each part of an example to a column. A dotted path, such as `extra_info.answer`, selects a nested value. */
const columnsSchema = z.strictObject({
  /** A complete chat. */
  messages: columnSchema,
  instruction: columnSchema,
  /** Material that the instruction refers to; it follows the instruction after an empty line. */
  input: columnSchema,
  system: columnSchema,
  history: columnSchema,
  plan: columnSchema,
  reasoning: columnSchema,
  answer: columnSchema,
  /** If it is false, as in KTO data, the answer is not trained. */
  label: columnSchema,
});

export const sourceSchema = z.strictObject({
  /** A file, a directory, or the id of a Hugging Face data set with an optional "@revision". */
  path: nameSchema,
  columns: columnsSchema.optional(),
  /** Default: by the file's extension. */
  format: z.enum(FILE_FORMATS).optional(),
  /** The character encoding of text files. Default: detected. */
  encoding: nameSchema.optional(),
  /** The cell delimiter of a CSV file. Default: detected from the header. */
  delimiter: nameSchema.optional(),
  /** A workbook sheet's name or 1-based number. */
  sheet: z.union([nameSchema, z.int().positive()]).optional(),
  /** The split of a directory or data set. Default: "train", if there are splits. */
  split: nameSchema.optional(),
  /** One of the `configs` in a data set's README.md. */
  subset: nameSchema.optional(),
  /** Glob patterns with `*` and `**` that select the files of a directory or data set. */
  files: z.union([nameSchema, z.array(nameSchema).min(1)]).optional(),
  /** Keeps chat templates, and the tags and tokenized spacing of WritingPrompts, unchanged. */
  verbatim: z.boolean().optional(),
});

export type DataSource = z.output<typeof sourceSchema>;
export type DataSourceInput = string | DataSource;
export type Columns = z.output<typeof columnsSchema>;

/** A string is shorthand for `{ path }`. */
export const dataSourceSchema = z.preprocess(
  (source: DataSourceInput) => (typeof source === "string" ? { path: source } : source),
  sourceSchema,
);
