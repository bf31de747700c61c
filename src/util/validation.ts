// Checks values against zod schemas, and reports what is wrong in our own words.
import { closestMatch } from "leven";
import type { z } from "zod";
import { FormatError, SettingError } from "./errors.ts";

export interface Violation {
  path: PropertyKey[];
  /** Starts with the dotted path. */
  message: string;
}

/** Returns the parsed settings. A `SettingError` starts with `source` and names the first invalid key. */
export function validate<T>(value: unknown, schema: z.ZodType<T>, source: string): T {
  const { data, violations } = checkSchema(value, schema);
  if (violations) throw new SettingError(`${source}: ${violations[0].message}`);
  return data;
}

/** As `validate`, for a file's content: it throws a `FormatError`. */
export function validateContent<T>(value: unknown, schema: z.ZodType<T>, source: string): T {
  const { data, violations } = checkSchema(value, schema);
  if (violations) throw new FormatError(`${source}: ${violations[0].message}`);
  return data;
}

export function checkSchema<T>(
  value: unknown,
  schema: z.ZodType<T>,
): { data: T; violations?: undefined } | { data?: undefined; violations: Violation[] } {
  const result = schema.safeParse(value, { error: describeIssue });
  return result.success ? result : { violations: result.error.issues.flatMap((issue) => listViolations(issue, [])) };
}

const MISSING = "is required";
const TYPE_NAMES: Record<string, string> = {
  int: "an integer",
  boolean: "true or false",
  array: "a list",
  tuple: "a list",
  object: "keys with values",
  record: "keys with values",
};

/** zod's error map. It is not called for a check that has a message of its own. */
function describeIssue(issue: z.core.$ZodRawIssue): string {
  // Only the raw issue has the schema, so its keys reach `listViolations` as the message.
  if (issue.code === "unrecognized_keys") return Object.keys((issue.inst as z.ZodObject).shape).join(",");
  if (issue.input === undefined) return MISSING;
  const expected = describeExpected(issue);
  const { discriminator } = issue as { discriminator?: string };
  const input = discriminator ? (issue.input as Record<string, unknown>)[discriminator] : issue.input;
  return input === undefined ? `expected ${expected}` : `expected ${expected}; received ${describeValue(input)}`;
}

function describeExpected(issue: z.core.$ZodRawIssue): string {
  switch (issue.code) {
    case "invalid_type":
      return TYPE_NAMES[issue.expected] ?? `a ${issue.expected}`;
    case "invalid_value":
      return formatOptions(issue.values);
    case "too_small":
      return describeBound(issue.inclusive === false ? "more than" : "at least", issue.minimum, issue.origin);
    case "too_big":
      return describeBound(issue.inclusive === false ? "less than" : "at most", issue.maximum, issue.origin);
    case "invalid_format":
      return issue.format === "regex" ? `a match for ${issue.pattern}` : `a valid ${issue.format}`;
    default:
      return Array.isArray(issue.options) ? formatOptions(issue.options) : "another kind of value";
  }
}

function formatOptions(options: readonly unknown[]): string {
  return new Intl.ListFormat("en-GB", { type: "disjunction" }).format(options.map(String));
}

function describeBound(relation: string, bound: number | bigint, valueType: string): string {
  const unit = { string: " character", array: " item" }[valueType] ?? "";
  return `${relation} ${bound}${unit}${unit && bound !== 1 ? "s" : ""}`;
}

/** Only a short word is quoted: a longer string may be an API key or a URL with a password, in the wrong setting. */
function describeValue(value: unknown): string {
  if (typeof value === "string") return /^[\w .,+-]{0,19}$/.test(value) ? JSON.stringify(value) : "a string";
  if (Array.isArray(value)) return `a list of ${value.length}`;
  return Object(value) === value ? TYPE_NAMES.object : String(value);
}

function listViolations(issue: z.core.$ZodIssue, parentPath: PropertyKey[]): Violation[] {
  const path = [...parentPath, ...issue.path];
  if (issue.code === "unrecognized_keys") {
    return issue.keys.map((key) => describeUnknownKey(path, key, issue.message.split(",")));
  }
  // Of a union's alternatives, report the one that the value came closest to.
  const closestIssues =
    issue.code === "invalid_union" &&
    issue.errors
      .toSorted((left, right) => countUnknownKeys(left) - countUnknownKeys(right))
      .find(([first]) => first.path.length > 0 || first.code !== "invalid_type");
  if (closestIssues) return closestIssues.flatMap((innerIssue) => listViolations(innerIssue, path));
  if (issue.message === MISSING) return [{ path, message: `${path.join(".") || "a value"} ${MISSING}` }];
  return [{ path, message: path.length > 0 ? `${path.join(".")}: ${issue.message}` : issue.message }];
}

function countUnknownKeys(issues: readonly z.core.$ZodIssue[]): number {
  return issues.flatMap((issue) => (issue.code === "unrecognized_keys" ? issue.keys : [])).length;
}

function describeUnknownKey(parentPath: PropertyKey[], key: string, knownKeys: readonly string[]): Violation {
  const normalizeKey = (name: string): string => name.toLowerCase().replace(/[_-]/g, "");
  const candidates = knownKeys.map(normalizeKey);
  const match = closestMatch(normalizeKey(key), candidates, { maxDistance: key.length > 3 ? 2 : 1 });
  const formatPath = (name: string): string => [...parentPath, name].join(".");
  const hint = match
    ? `did you mean ${formatPath(knownKeys[candidates.indexOf(match)])}?`
    : `expected ${formatOptions(knownKeys)}`;
  return { path: [...parentPath, key], message: `${formatPath(key)} is not a setting; ${hint}` };
}
