// Upgrades the records that earlier releases stored in a run. docs/formats.md says when a migration is needed.
import { z } from "zod";

/** Converts a parsed JSON record to the next format version. The record has not been validated yet. */
export type Migration = (record: Record<string, unknown>) => Record<string, unknown>;

/** For run.json. Append only: the migration at index i converts version i + 1 to version i + 2. */
export const RUN_MIGRATIONS: readonly Migration[] = [];

/** For every stage.json, filter-stage.json and scorer.json, in the same order. */
export const STAGE_MIGRATIONS: readonly Migration[] = [];

export interface StoredFormat<Fields> {
  /** The version to write. */
  version: number;
  /** Accepts every version up to `version`, and returns the current fields without the version. */
  schema: z.ZodType<Fields>;
}

/** Records are migrated in memory, so reading a run never modifies it. */
export function defineFormat<Fields>(
  fieldsSchema: z.ZodType<Fields>,
  migrations: readonly Migration[],
): StoredFormat<Fields> {
  const version = migrations.length + 1;
  const supportedVersions = Array.from({ length: version }, (_, index) => index + 1);
  const message = `this release of dpwriter reads version ${supportedVersions.join(" or ")} of this format`;
  const schema = z
    .looseObject({ version: z.literal(supportedVersions, message) })
    .transform(({ version: storedVersion, ...record }, context): unknown => {
      try {
        return migrations.slice(storedVersion - 1).reduce((migrated, migrate) => migrate(migrated), record);
      } catch (error) {
        context.addIssue(`cannot migrate from version ${storedVersion} to version ${version}: ${error}`);
        return z.NEVER;
      }
    })
    .pipe(fieldsSchema);
  return { version, schema };
}
