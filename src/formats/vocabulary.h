#pragma once

#include <cstdint>
#include <string>

#include "data/dataset.h"
#include "formats/stored_model.h"

// Keeps a model and the ids that it is given to one vocabulary.
namespace stoker {

// For tokenizers that agree: one with the tokens of both, and with what the model was published
// with.
Tokenizer joined_tokenizer(const Tokenizer& other, const Tokenizer& models);

// Throws InputError for data that shows that its ids cannot be those of a model with no tokenizer.
// Text must be checked before it is prepared, and a data folder after it has been opened.
void refuse_text_without_tokenizer(const StoredModel& model, const std::string& data_path);
void check_tokenizer_size(const StoredModel& model, const Dataset& data, const std::string& path);

// Gives each table a row for each new token: the mean of its rows, so that the model's predictions
// hardly change. A model with that many tokens stays as it is.
void grow_vocabulary(StoredModel& model, int64_t vocab);

// Grows a model that lacks ids of the data, to the size of the data's tokenizer or to
// `least_vocab`.
void make_room_for(const Dataset& data, int64_t least_vocab, StoredModel& model);

}  // namespace stoker
