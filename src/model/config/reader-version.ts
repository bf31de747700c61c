// How a model's files and a data set's rows are interpreted. Runs, checkpoints and exports record the version, so that a
// correction to a reader changes neither their token ids, their data, nor the scores on which a run was calibrated.
import { z } from "zod";

/**
 * 1: release 0.1.0, which recorded no version. Of a model, it ignores `auto_map`, `pad_token_id`, an adapter's
 * `target_modules`, and tokens that tokenizer.json lacks. In data, it knows no loss mask but `weight`, and no label, chat
 * template, implicit prompt, opening assistant's turn or unpaired `</think>`, and it accepts lone surrogates.
 * 2: reads all of these.
 */
export const readerVersionSchema = z.literal([1, 2]).default(1);

export type ReaderVersion = z.output<typeof readerVersionSchema>;

export const READER_VERSION: ReaderVersion = 2;
