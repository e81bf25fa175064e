/** The text of a model's files by name, as a worker reads them and sends them to its gateways. */
export type ModelFiles = Record<string, string>;

/** A file that is absent reads as an empty object. */
export function jsonFile<Shape = Record<string, unknown>>(files: ModelFiles, name: string): Shape {
  try {
    return JSON.parse(files[name] ?? '{}');
  } catch (error) {
    throw new Error(`${name} is truncated or is not JSON: ${(error as Error).message}`);
  }
}
