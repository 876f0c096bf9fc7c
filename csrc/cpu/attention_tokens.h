// Attention over a cache whose pages hold one token each, as in a beam search.
#pragma once

#include "common/params.h"

namespace ff {

// Runs the call and gives true if it is plain attention of that kind, in fp32, over few keys.
bool attend_to_tokens(const Attention& call, Launch launch);

}  // namespace ff
