// The ways of sending weights that trainers try and that Tokenwire lacks.
import { FROM_DISK } from '../../fleet/broadcast-group.js';
import { ApiError } from '../../ground/errors.js';
import type { HttpServer } from '../http/server.js';

const AS_FOLDER = 'Save it as a PEFT folder and call /load_lora_adapter.';

const refusals = {
  [`Weights cannot be sent as tensors or over CUDA IPC. ${FROM_DISK}`]: [
    '/update_weights_from_tensor',
    '/update_weights_from_ipc',
  ],
  [`prime-rl's own NCCL broadcast is not passed on. Use its filesystem broadcast. ${FROM_DISK}`]: ['/init_broadcaster'],
  [`An adapter cannot be sent over NCCL. ${AS_FOLDER}`]: [
    '/load_lora_adapter_from_distributed',
    '/areal_set_update_weight_meta_lora',
    '/areal_update_weights_lora_xccl',
  ],
  "A draft model's weights cannot be updated. Turn speculative decoding off in the trainer.": [
    '/start_draft_weight_update',
  ],
};

export function addTransportRoutes(server: HttpServer): void {
  for (const [message, paths] of Object.entries(refusals)) {
    for (const path of paths) {
      server.post(path, { config: { access: 'admin' }, schema: { hide: true } }, async () => {
        throw new ApiError('unsupported', message);
      });
    }
  }
}
