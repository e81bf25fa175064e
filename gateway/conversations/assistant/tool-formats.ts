import { LRUCache } from 'lru-cache';
import { chooseFormat } from '../../resources/text/reasoning-formats.js';
import { deepseekV3, deepseekV31 } from './formats/deepseek.js';
import { deepseekV4, deepseekV32, deepseekV41 } from './formats/dsml.js';
import { gemma4 } from './formats/gemma.js';
import { glm45, glm47 } from './formats/glm.js';
import { granite } from './formats/granite.js';
import { harmony } from './formats/harmony.js';
import { hermes } from './formats/hermes.js';
import { kimiK2 } from './formats/kimi.js';
import { llamaJson } from './formats/llama-json.js';
import { minimaxM2 } from './formats/minimax.js';
import { mistral, mistralList, mistralWithIds } from './formats/mistral.js';
import { lfm2, olmo3, pythonic } from './formats/pythonic.js';
import { qwenXml, seedOss } from './formats/qwen-xml.js';
import type { ToolFormat } from './syntax/tool-format.js';
import { readsCall, templateCall } from './template-call.js';

/** A template's format is the first that recognises it and reads its calls, so those with the commonest markers come last. */
export const toolFormats: ToolFormat[] = [
  harmony,
  gemma4,
  kimiK2,
  deepseekV32,
  deepseekV4,
  deepseekV41,
  deepseekV3,
  deepseekV31,
  mistralWithIds,
  mistralList,
  mistral,
  minimaxM2,
  seedOss,
  qwenXml,
  glm45,
  glm47,
  granite,
  lfm2,
  olmo3,
  pythonic,
  hermes,
  llamaJson,
];

const recognised = new LRUCache<string, ToolFormat[]>({
  max: 64,
  memoMethod(template) {
    const written = templateCall(template);
    return toolFormats.filter((format) => format.recognises(template) && (!written || readsCall(format, written)));
  },
});

/** `chosen` is a format's name, `auto` or `none`. */
export const toolFormatOf = (template: string, chosen: string) =>
  chosen === 'auto' ? recognised.memo(template)[0] : chooseFormat(toolFormats, template, chosen);
