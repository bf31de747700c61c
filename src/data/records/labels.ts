// Row labels, with which KTO data marks an answer as undesirable.
import { type ColumnPath, getNestedValue } from "./columns.ts";
import { equalsNumber, isFalse } from "./masks.ts";
import { type Fields, type FileRow, isNonEmpty, RowError } from "./rows.ts";

function isBinaryValue(value: unknown): boolean {
  if (typeof value === "string" && /^(true|false)$/i.test(value.trim())) return true;
  return typeof value === "boolean" || equalsNumber(value, 0) || equalsNumber(value, 1);
}

/** Interprets the label columns of one file. */
export class LabelReader {
  private readonly rereadFile: () => AsyncIterable<FileRow>;
  /** Keyed by column name. */
  private readonly binaryColumns = new Map<string, Promise<boolean>>();

  constructor(rereadFile: () => AsyncIterable<FileRow>) {
    this.rereadFile = rereadFile;
  }

  /** Throws RowError if a label is false. 0 and the text "false" count only in a binary column, not among classes or scores. */
  async assertTrainable(record: Fields, paths: readonly ColumnPath[]): Promise<void> {
    for (const path of paths) {
      const name = path.join(".");
      const label = getNestedValue(record, path);
      const mayBeFalse = isFalse(label) || equalsNumber(label, 0);
      if (!mayBeFalse) continue;
      if (label === false || (await this.binaryColumns.getOrInsertComputed(name, () => this.isBinary(path)))) {
        throw new RowError(
          `"${name}" is ${label}, so the answer is not trained; set columns.label to null to train it`,
        );
      }
    }
  }

  private async isBinary(path: ColumnPath): Promise<boolean> {
    for await (const row of this.rereadFile()) {
      const label = "record" in row ? getNestedValue(row.record, path) : undefined;
      if (isNonEmpty(label) && !isBinaryValue(label)) return false;
    }
    return true;
  }
}
