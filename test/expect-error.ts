import { expect } from "vitest";

/**
 * Asserts that `action` throws or rejects with an error that has `code`, and whose message contains every one of
 * `values`. Returns the error. For a synchronous `action`, the result need not be awaited.
 */
export function expectError(action: Promise<unknown> | (() => unknown), code: string, ...values: (string | RegExp)[]) {
  const checkError = (error) => {
    expect(error?.code, `the code of ${error}`).toBe(code);
    for (const value of values) expect(error.message).toMatch(value);
    return error;
  };
  const failTest = () => expect.fail(`expected an error with the code ${code}`);
  let result: unknown;
  try {
    result = typeof action === "function" ? action() : action;
  } catch (error) {
    return checkError(error);
  }
  return result instanceof Promise ? result.then(failTest, checkError) : failTest();
}
