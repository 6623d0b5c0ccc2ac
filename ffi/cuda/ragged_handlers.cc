#include "cuda/handlers.h"

namespace jaxmma {

HandlerList ragged_handlers() { return {}; }

}  // namespace jaxmma
