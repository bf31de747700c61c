import { quantile } from "../src/util/numbers.ts";

/** The median of `items`, or of their property `key`. NaN if there are none. */
export const computeMedian = (items, key) => quantile(key ? items.map((item) => item[key]) : items, 0.5);

export const formatNumber = (value, digits, unit = "") => (Number.isFinite(value) ? value.toFixed(digits) + unit : "-");
