// The ways of sending weights that trainers try and that Tokenwire lacks.
import { ApiError } from '../../ground/errors.js';
import type { HttpServer } from '../http/server.js';

export const FROM_DISK = 'Save the weights as safetensors and call /update_weights_from_disk.';

const paths = [
  '/init_weights_update_group',
  '/destroy_weights_update_group',
  '/update_weights_from_distributed',
  '/update_weights_from_tensor',
  '/update_weights_from_ipc',
  '/pull_weights',
  '/init_weight_transfer_engine',
  '/init_broadcaster',
  '/start_weight_update',
  '/finish_weight_update',
  '/fetch_weights',
  '/collective_rpc',
];

export function addTransportRoutes(server: HttpServer): void {
  for (const path of paths) {
    server.post(path, { config: { access: 'admin' }, schema: { hide: true } }, async () => {
      throw new ApiError('unsupported', `Weights cannot be sent over NCCL, CUDA IPC or as deltas. ${FROM_DISK}`);
    });
  }
}
