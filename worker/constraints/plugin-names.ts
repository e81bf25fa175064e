import { parse } from 'node:path';

/** The name by which requests know the plug-in that `--logits-processor` names: its file's, without the extension. */
export function pluginName(specifier: string): string {
  return parse(specifier).name;
}
